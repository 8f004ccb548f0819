"""Each hook raises, or finds its target gone. The engine serves on, and `blind` says which."""

import pytest

from kvwatch.engine_hooks.sglang import targets
from tests.unit.hooks.handlers import OPTIONAL_PARTS, PARTS

HANDLERS = {
    f"{part.__name__}.{name}": name.split("_", 1)[1]
    for part in PARTS
    for name in vars(part)
    if name.startswith(("before_", "after_"))
}
_AT_START = ("start", "ready", "http", "warm_up", "rust")
_AT_STOP = ("sigterm", "shutdown")
# These run only when one of SGLang's own GPU detectors fires, or KV is restored from a host pool.
# tests/unit/hooks/test_reporter.py makes a hook raise.
_OUT_OF_REACH = ("engine_checksum", "engine_canary", "start_restore")
# These need a memory saver, another front end, or the abort of a request that waits in a queue.
_OUT_OF_REACH += ("unmap", "map", "workers", "stock_warm_up", "named_warm_ups", "grpc", "kill")
_OUT_OF_REACH += ("send_abort",)
# This lab has no pipeline, no tier and no state, and so no use for these.
_UNUSED = {"reserve_host", "gate_stage"} | {
    name.split("_", 1)[1]
    for part in OPTIONAL_PARTS
    for name in vars(part)
    if name.startswith(("before_", "after_"))
} - {"launch", "clear", "cache"}
_IN_TRAFFIC = {*HANDLERS.values()} - {*_AT_START, *_AT_STOP, *_OUT_OF_REACH, *_UNUSED}


def handlers(hooks):
    return [handler for handler, hook in HANDLERS.items() if hook in hooks]


def test_with_nothing_broken_nothing_is_reported(site):
    site.revive()

    site.assert_serves()

    assert site.findings() == []


@pytest.mark.parametrize("every", [1, 3], ids=["always", "now and then"])
@pytest.mark.parametrize("handler", handlers(_IN_TRAFFIC))
def test_a_hook_raises_in_traffic(site, handler, every):
    site.revive()
    error = site.sabotage(raises=handler, every=every)

    site.assert_serves()

    site.assert_only_blind(f"hook {HANDLERS[handler]} failed", error)


@pytest.mark.parametrize("handler", handlers(_AT_START))
def test_a_hook_raises_as_the_engine_starts(site, handler):
    error = site.sabotage(raises=handler)

    site.restart()

    site.assert_serves()
    site.assert_only_blind(f"hook {HANDLERS[handler]} failed", error)


@pytest.mark.parametrize("handler", handlers(_AT_STOP))
def test_a_hook_raises_as_the_engine_stops(site, handler):
    error = site.sabotage(raises=handler)

    site.lab.processes["prefill"].terminate(20)
    site.lab.start("prefill")

    site.assert_serves()
    site.assert_only_blind(f"hook {HANDLERS[handler]} failed", error)


@pytest.mark.parametrize("hook", [hook for hook in targets.HOOKS if hook not in {"grpc", *_UNUSED}])
def test_a_hooks_target_is_gone(site, hook):
    """1.0 has no gRPC server to lose."""
    site.sabotage(removed=hook)

    site.restart()

    site.assert_serves()
    site.assert_only_blind(f"did not attach: {hook}")
