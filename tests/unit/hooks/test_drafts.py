"""A draft model's buffers, which the engine registers after the target's."""

from types import SimpleNamespace

import pytest
import torch

from kvwatch.core.stamp import PromptId
from kvwatch.detectors.device.streams import InlineStream
from kvwatch.engine_hooks.sglang.transports import handoff_buffers
from tests.unit.hooks.devices import Memory

PAGES = [3, 9]
_COLUMNS = ("data_ptrs", "data_lens", "item_lens")


def as_a_pool(memory):
    def columns(kind):
        return [getattr(memory.kv_args, f"{kind}_{column}") for column in _COLUMNS]

    kv, state = [list(c) for c in columns("kv")], [list(c[0]) for c in columns("state")]
    return SimpleNamespace(get_contiguous_buf_infos=lambda: kv, get_state_buf_infos=lambda: state)


def register(target, draft):
    for column in _COLUMNS:
        getattr(target.kv_args, f"kv_{column}").extend(getattr(draft.kv_args, f"kv_{column}"))
        (state,), (drafts,) = (getattr(m.kv_args, f"state_{column}") for m in (target, draft))
        state.extend(drafts)


def stamp(memory, draft=None):
    buffers = handoff_buffers(memory.kv_args, torch.device("cpu"), InlineStream(), without=draft)
    state = buffers.state_spans([PAGES])
    checksum = buffers.checksum([buffers.kv_span(PAGES), *state], PromptId(7, 8), full=True)
    return buffers.kv_layout, buffers.state_layout(state), checksum.wait()


@pytest.mark.parametrize("part", ["kv", "state"])
def test_a_role_with_a_draft_checks_the_same_bytes_as_one_without(part):
    prefill, decode, draft = Memory(state="dsa"), Memory(state="dsa"), Memory((16,), "dsa", seed=1)
    prefill.kv_args.kv_layer_ids, decode.kv_args.kv_layer_ids = [0, 1, 2], [0, 1, 2, 3]
    register(decode, draft)
    assert stamp(decode, as_a_pool(draft)) == stamp(prefill)

    getattr(decode, part)[-1][PAGES[0]] += 1

    assert stamp(decode, as_a_pool(draft)) != stamp(prefill)


@pytest.mark.parametrize("is_shared", [True, False], ids=["the target's own pool", "not sent"])
def test_a_draft_that_adds_no_buffer_takes_none_from_the_checksum(is_shared):
    target = Memory(state="mamba")
    draft = target if is_shared else Memory((16,), "mamba")

    assert stamp(target, as_a_pool(draft)) == stamp(target)


def test_an_unknown_kind_of_state_leaves_the_known_ones_hashed():
    memory = Memory(state="dsa")
    alone = stamp(memory)
    memory.kv_args.state_types.append(SimpleNamespace(value="dsa_tail"))

    assert stamp(memory) == alone
    assert handoff_buffers(memory.kv_args, torch.device("cpu"), InlineStream()).has_unknown_state
