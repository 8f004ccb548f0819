"""The engine unmaps its pool, then flushes. A write in between would kill the GPU's context."""

import pytest

from kvwatch.detectors.device import streams
from tests.unit.hooks.test_ledger import admit, start
from tests.unit.hooks.test_ledger_on_a_device import LateBridge

pytestmark = pytest.mark.usefixtures("without_sglang")


def saver(engine, hook, tag):
    engine.hook(hook)(lambda *_: None, "the memory saver", tag)


def with_cached_pages(**options):
    engine = start(**options)
    admit(engine, "cached", answer=2)
    return engine, engine.allocator.get_kvcache().layers


@pytest.mark.parametrize("scrub", [False, True])
def test_an_unmapped_pool_is_left_alone_and_scrubbed_once_it_is_back(scrub):
    engine, layers = with_cached_pages(scrub=scrub)
    before = layers.clone()

    saver(engine, "unmap", "kv_cache")
    engine.tree_cache.evict(None)
    engine.allocator.clear()
    saver(engine, "map", "weights")
    engine.allocator.clear()
    assert layers.equal(before)

    saver(engine, "map", "kv_cache")
    assert bool(layers.any()) is not scrub
    assert engine.findings == []


def test_releasing_the_weights_alone_does_not_hold_up_a_scrub():
    engine, layers = with_cached_pages(scrub=True)

    saver(engine, "unmap", "weights")
    engine.allocator.clear()

    assert not layers.any()


def test_the_pool_is_not_unmapped_under_a_queued_scrub(monkeypatch):
    bridge = LateBridge()
    monkeypatch.setattr(streams, "bridge_to", lambda _device: bridge)
    engine, _ = with_cached_pages(scrub=True)
    engine.allocator.clear()
    bridge.log.clear()

    saver(engine, "unmap", "kv_cache")

    assert bridge.log == ["wait"]
