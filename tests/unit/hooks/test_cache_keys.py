"""What a cache entry means: all that shaped its KV."""

from types import SimpleNamespace

import pytest

from kvwatch.agent.model.policy import DEFAULT_RESPONSES, Response
from kvwatch.core.findings import Kind
from kvwatch.engine_hooks.sglang.request_hooks import CacheKeyHooks
from tests.rig.parts import Request
from tests.unit.hooks.test_ledger import admit, said, start

pytestmark = pytest.mark.usefixtures("without_sglang")


def hooks_of(engine, options, name="one:1"):
    return CacheKeyHooks(engine, options, name)


def key(hooks, lora_id=None, **given):
    """As the engine makes it."""
    req = Request("r", [1])
    req.extra_key = (given.get("extra_key") or "") + (lora_id or "") or None
    hooks.after_arrive(None, req, lora_id=lora_id, **given)
    return req.extra_key


@pytest.mark.parametrize("name", ["input_embeds", "positional_embed_overrides"])
def test_kv_from_embeddings_is_cached_for_its_request_alone(name):
    hooks = hooks_of(start(), {})

    assert key(hooks) is None
    assert len({None, key(hooks, **{name: []}), key(hooks, **{name: []})}) == 3


def test_the_ranks_of_an_engine_agree_on_that_key_and_no_other_engine_does():
    engines = ("one:1", "one:1", "other:1")

    first, second, other = (key(hooks_of(start(), {}, e), input_embeds=[]) for e in engines)

    assert first == second != other


def test_a_callers_key_cannot_pass_for_an_adapter():
    hooks = hooks_of(start(), {"enable_lora": True})

    assert len({key(hooks, "ab"), key(hooks, extra_key="ab"), key(hooks, "b", extra_key="a")}) == 3


def test_new_weights_change_the_key_only_while_old_kv_is_left():
    engine = start()
    hooks = hooks_of(engine, {})
    hooks.after_new_weights(None, None, "v2")
    keys = [key(hooks)]

    admit(engine, "cached", answer=2)
    for _ in range(2):
        hooks.after_new_weights(None, None, None)
        keys.append(key(hooks))

    assert keys[0] is None and len(set(keys)) == 3


def test_engines_that_share_a_storage_share_only_the_same_weights_entries():
    def key_of(version):
        return key(
            hooks_of(start(), {"weight_version": version, "hicache_storage_backend": "file"})
        )

    assert key_of("default") is None
    assert key_of("v1") == key_of("v1") != key_of("v2")


def test_an_update_shares_a_storage_only_under_a_new_version():
    options = {"enable_hierarchical_cache": True, "hicache_storage_backend": "file"}

    def key_after(name, *updates):
        hooks = hooks_of(start(), options | {"weight_version": "v1"}, name)
        for version in updates:
            hooks.after_new_weights(None, None, version)
        return key(hooks)

    restarted = key(hooks_of(start(), options | {"weight_version": "v2"}))
    assert key_after("a", "v2") == key_after("b", "v2", None, "v2") == restarted
    assert len({key_after("a"), *(key_after(n, v) for n in "ab" for v in (None, "v1"))}) == 5


def test_a_flush_after_the_update_leaves_the_key_as_it_was():
    engine = start()
    hooks = hooks_of(engine, {})
    admit(engine, "cached", answer=2)

    hooks.after_new_weights(None, None, "v2")
    engine.allocator.clear()

    assert key(hooks) is None


def test_the_ledger_finds_a_hit_that_crosses_what_was_added():
    engine = start()
    hooks = hooks_of(engine, {})
    admit(engine, "old", token=1, answer=2)
    hooks.after_new_weights(None, None, "v2")
    req = Request("new", [1] * 10, [7] * 2)
    hooks.after_arrive(None, req)
    req.extra_key = None

    engine.admit(req)

    assert said(engine) == [("cache_identity", "new", "old", True)]


@pytest.mark.parametrize(("image", "is_other"), [(5, False), (5 + 2**30, True), (None, True)])
def test_a_hit_on_another_image_is_blocked_and_pages_but_disables_nothing(image, is_other):
    """The engine pads both with the same ids, which a caller can also send as they are."""
    engine = start()
    for rid, number in (("first", 5), ("second", image)):
        req = Request(rid, [1] * 4 + [9] * 6, [7] * 2)
        item = SimpleNamespace(offsets=[(4, 8)], hash=number)
        req.multimodal_inputs = number and SimpleNamespace(mm_items=[item])
        engine.admit(req)

    assert said(engine) == [("media_collision", "second", "first", True)] * is_other
    assert DEFAULT_RESPONSES[Kind.MEDIA_COLLISION] is Response.PAGE
