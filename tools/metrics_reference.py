"""The reference's list of metrics, from the families that an agent exports."""

import tempfile
from pathlib import Path

from prometheus_client.core import Metric

from kvwatch.agent.app import Outside, opened
from kvwatch.agent.config.schema import Config, LiveConfig
from kvwatch.agent.model.clocks import Clocks
from kvwatch.agent.status.metrics.collector import AgentCollector
from kvwatch.agent.status.metrics.families import RANK
from kvwatch.core.folder import Folder
from kvwatch.engines.http import Client

_INTRODUCTION = """\
The agent serves these at `/metrics`, and can [send them over OTLP](monitoring.md#opentelemetry).
*Rank* stands for the labels `model`, `engine`, `role` and `rank`. No label holds a request id.
"""
_NOTES = {
    "Models": (
        "[Concepts](concepts.md#conditions) explains the conditions, faults and levels.\n"
        "Of the series that are 1 with a label, only the one that applies exists."
    ),
    "Actions, fleet and paging": "The `fleet_` series exist only with etcd.",
    "Engines": (
        "An engine that the agent reads over HTTP has its sizes with an empty `rank`. The hooks'\n"
        "share of a rank's time is the rate of `hook_busy_seconds_total` over that of\n"
        "`hook_timed_seconds_total`."
    ),
    "Requests": (
        "The ranks of an attention group have one series between them, so a sum counts each\n"
        "request once. Checksums are the exception. A check has verified a request when all of\n"
        "its ranks have, and [Coverage](coverage.md#reasons) lists the reasons for skipping one.\n"
        "Handoffs that a caller mispaired stay out of the token and page counters."
    ),
    "GPUs": "A series that a [GPU](monitoring.md#gpu-health) does not report is left out.",
    "The agent": "The usual `process_` series of a Prometheus client come with it.",
}


def section() -> str:
    # An agent whose loops are not started reaches for nothing, this address included.
    config = Config.model_validate({"fleet": {"endpoints": ["http://127.0.0.1:9"]}})
    outside = Outside(Client(None), None, lambda *_: None, lambda _work: None, Clocks())
    parts = [_INTRODUCTION]
    with (
        tempfile.TemporaryDirectory() as folder,
        opened(LiveConfig(lambda: config), Folder(Path(folder)), outside) as agent,
    ):
        for title, families in AgentCollector(agent.reader.snapshot).topics().items():
            rows = [_row(family) for family in families if family.name.startswith("kvwatch_")]
            parts += [f"### {title}\n", *([f"{_NOTES[title]}\n"] if title in _NOTES else [])]
            parts.append(
                "\n".join(["| Name | Type | Labels | Meaning |", "|---" * 4 + "|", *rows, ""])
            )
    return "\n".join(parts)


def _row(family: Metric) -> str:
    name = family.name + ("_total" if family.type == "counter" else "")
    labels = ", ".join(f"`{label}`" for label in family._labelnames)
    labels = labels.replace(", ".join(f"`{label}`" for label in RANK), "*rank*")
    return f"| `{name}` | {family.type} | {labels} | {family.documentation} |"
