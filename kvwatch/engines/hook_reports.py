"""Learns engines from the reports of their hooks."""

import contextlib
import dataclasses
import time
from collections.abc import Iterable

from kvwatch.core.errors import FormatError
from kvwatch.core.folder import Folder
from kvwatch.core.reports import SILENT_AFTER_S, EngineReport
from kvwatch.engines import hook_files
from kvwatch.engines.model import Engine, RankSize


def engine(reports: Iterable[EngineReport]) -> Engine:
    """`reports` come from the ranks of one engine."""
    ordered = tuple(sorted(reports, key=lambda report: report.facts.rank))
    first, facts = ordered[0], ordered[0].facts
    return Engine(
        source=facts.engine,
        name=facts.engine,
        instance=f"{facts.engine} {facts.role} {first.started}",
        role=facts.role,
        model=facts.model,
        version=facts.version,
        ranks=tuple(
            RankSize(f"rank {f.rank}" if len(ordered) > 1 else "", f.pool_tokens, f.input_limit)
            for f in (report.facts for report in ordered)
        ),
        page_size=facts.page_size,
        context_length=facts.context_length,
        setup=first.setup,
        reports=ordered,
    )


def merge(engines: Iterable[Engine], reports: Iterable[EngineReport]) -> list[Engine]:
    """Add this host's reports, which are fresher than the API's and cover every rank here."""
    merged = {known.source: known for known in engines}
    by_engine: dict[str, dict[int, EngineReport]] = {}
    for report in reports:
        by_engine.setdefault(report.facts.engine, {})[report.facts.rank] = report
    for name, local in by_engine.items():
        known = next((known for known in merged.values() if known.name == name), None)
        ranks = {report.facts.rank: report for report in (known.reports if known else ())} | local
        source, direct = (known.source, known.direct) if known else (name, None)
        merged[source] = dataclasses.replace(engine(ranks.values()), source=source, direct=direct)
    return list(merged.values())


def running(folder: Folder) -> list[EngineReport]:
    """The reports in the folder whose ranks are still writing them."""
    reports = []
    with contextlib.suppress(OSError):
        for path in folder.engines.glob("*.json"):
            with contextlib.suppress(OSError, FormatError):
                report = hook_files.read(path, EngineReport)
                fresh = time.time() - path.stat().st_mtime < SILENT_AFTER_S
                if fresh and not hook_files.was_stopped(folder, report):
                    reports.append(report)
    return reports
