"""A Mooncake batch ends within its time-out. One that outlives it writes to freed pages."""

from collections.abc import Iterator

from kvwatch.core.reports import BATCH_BOUND, LEAST_TRANSFER_TIMEOUT_S, TRANSFER_TIMEOUT
from kvwatch.engines import versions
from kvwatch.engines.model import PREFILL, Engine
from kvwatch.preflight.results import SHOW_ENVIRONMENT, Deployment, Result, Status, Subject

CHECK = "transfer_batches"


def run(deployment: Deployment) -> Iterator[Result]:
    for engine in deployment.engines:
        if engine.role == PREFILL:
            yield _judge(Subject(CHECK, [engine]), engine, deployment)


def _judge(subject: Subject, engine: Engine, deployment: Deployment) -> Result:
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
