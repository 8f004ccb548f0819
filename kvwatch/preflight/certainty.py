"""Marks the unknown results on which `kvwatch check`'s verdict depends: those that could fail.

Its exit 0 is taken as proof, and its user can supply what is missing. The agent runs the same
checks unmarked, as an outage must not last for want of a release's number.
"""

import dataclasses
from collections.abc import Sequence

from kvwatch.engines.model import Engine
from kvwatch.engines.sglang import options
from kvwatch.preflight import auto_truncate, build, deferred_release, proxy_abort, suite
from kvwatch.preflight.input_limit import longest_prompts
from kvwatch.preflight.results import Deployment, Result, Status

_ALWAYS = (*suite.ESSENTIAL, build.OVER_LENGTH, proxy_abort.CHECK, "model", "page_size")


def mark(results: Sequence[Result], deployment: Deployment) -> list[Result]:
    by_name = {engine.name: engine for engine in deployment.engines}

    def decides(result: Result) -> bool:
        engines = (by_name[name] for name in result.engines if name in by_name)
        return result.check in _ALWAYS or any(_could_fail(result, e, deployment) for e in engines)

    return [
        dataclasses.replace(result, decisive=result.status is Status.UNKNOWN and decides(result))
        for result in results
    ]


def _could_fail(result: Result, engine: Engine, deployment: Deployment) -> bool:
    peers = deployment.peers(engine)
    if result.check == deferred_release.CHECK:
        # A variable that cannot be seen is taken to have its release's default.
        return not options.defers_by_default(engine.version)
    if result.check == auto_truncate.CHECK:
        return any(
            len({*longest_prompts(engine, peer), *longest_prompts(peer, engine)}) > 1
            for peer in peers
        )
    if result.check == "kv_dtype":
        # Where no node has the option at all, none has been set apart by it.
        return any(e.setup.kv_dtype or e.setup.kv_dtype_follows for e in (engine, *peers))
    return False
