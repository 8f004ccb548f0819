"""Decode holds an aborted request's pages until prefill has stopped writing to them."""

from collections.abc import Iterator

from kvwatch.core.reports import DEFERRED_RELEASE
from kvwatch.engines.sglang import options
from kvwatch.preflight.results import SHOW_ENVIRONMENT, Deployment, Result, Status, Subject

CHECK = "deferred_release"


def run(deployment: Deployment) -> Iterator[Result]:
    for engine in deployment.disaggregated():
        subject, setup = Subject(CHECK, [engine]), engine.setup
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
