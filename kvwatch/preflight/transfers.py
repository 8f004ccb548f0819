"""Checks that no transfer can outlive its request, and write to pages that were freed."""

from collections.abc import Iterator

from kvwatch.core.reports import (
    BATCH_BOUND,
    DEFERRED_RELEASE,
    LEAST_TRANSFER_TIMEOUT_S,
    TRANSFER_TIMEOUT,
)
from kvwatch.engines import versions
from kvwatch.engines.model import PREFILL, Engine
from kvwatch.engines.sglang import options
from kvwatch.preflight.results import SHOW_ENVIRONMENT, Deployment, Result, Status, Subject

DEFERRED = "deferred_release"
BATCHES = "transfer_batches"


def deferred_release(deployment: Deployment) -> Iterator[Result]:
    """Decode holds an aborted request's pages until prefill has stopped writing to them."""
    for engine in deployment.disaggregated():
        subject, setup = Subject(DEFERRED, [engine]), engine.setup
        values = {"enabled": setup.deferred_release, "timeout_s": setup.release_timeout_s}
        if setup.deferred_release is None:
            detail = f"{DEFERRED_RELEASE} cannot be seen"
            if (default := options.defers_by_default(engine.version)) is not None:
                detail += (
                    f"; SGLang {engine.version} has it {'on' if default else 'off'} by default"
                )
            yield subject.result(Status.UNKNOWN, detail, SHOW_ENVIRONMENT, **values)
        elif setup.deferred_release:
            yield subject.result(Status.PASS, "deferred KV release is on", **values)
        else:
            yield subject.result(
                Status.FAIL,
                "deferred KV release is off, so aborted KV can land in another request's pages",
                f"set {DEFERRED_RELEASE}=1 on both roles",
                **values,
            )


def transfer_batches(deployment: Deployment) -> Iterator[Result]:
    """A Mooncake batch ends within its time-out. One that outlives it writes to freed pages."""
    for engine in deployment.engines:
        if engine.role == PREFILL:
            yield _judge_batches(Subject(BATCHES, [engine]), engine, deployment)


def _judge_batches(subject: Subject, engine: Engine, deployment: Deployment) -> Result:
    setup = engine.setup
    if setup.transport not in (None, "mooncake"):
        detail = f"its transport is {setup.transport}, not Mooncake"
        return subject.result(Status.PASS, detail, transport=setup.transport)
    if setup.batch_pages is None:
        return subject.result(Status.UNKNOWN, f"{BATCH_BOUND} cannot be seen", SHOW_ENVIRONMENT)

    # Decode frees the pages at its own time-out, so a batch must end before that too.
    holds = [peer.setup.release_timeout_s for peer in deployment.peers(engine)]
    timeout_s = min(filter(None, [setup.transfer_timeout_s or LEAST_TRANSFER_TIMEOUT_S, *holds]))
    values = {
        "batch_pages": setup.batch_pages,
        "page_bytes": setup.page_bytes,
        "timeout_s": timeout_s,
        "link_gbit": deployment.link_gbit,
    }
    page_s = (setup.page_bytes or 0) * 8 / (deployment.link_gbit * 1e9)
    fix = f"set {BATCH_BOUND}"
    if page_s:
        fix += f"={max(1, int(timeout_s / 2 / page_s))}, which takes half of {timeout_s:g} s"
    if versions.at_least(engine.version, "0.5.20") is False:
        fix += "; it needs SGLang 0.5.20 or later"
    if setup.batch_pages <= 0:
        return subject.result(Status.WARN, "Mooncake batches have no bound", fix, **values)
    if not page_s:
        detail = f"a batch holds up to {setup.batch_pages} pages, whose size cannot be seen"
        return subject.result(Status.UNKNOWN, detail, "install the hooks", **values)

    batch_s = values["batch_s"] = setup.batch_pages * page_s
    detail = (
        f"a batch of {setup.batch_pages} pages takes {batch_s:.2g} s"
        f" at {deployment.link_gbit:g} Gbit/s"
    )
    if batch_s <= timeout_s:
        return subject.result(Status.PASS, f"{detail}, within {timeout_s:g} s", **values)
    if setup.transfer_timeout_s is None and all(batch_s <= hold for hold in holds if hold):
        detail += f", and {TRANSFER_TIMEOUT} cannot be seen"
        return subject.result(Status.UNKNOWN, detail, f"install the hooks, or {fix}", **values)
    return subject.result(Status.WARN, f"{detail}, longer than {timeout_s:g} s", fix, **values)
