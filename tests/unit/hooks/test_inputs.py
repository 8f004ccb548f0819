"""What a forward pass is given, and what its sampler returns."""

from types import SimpleNamespace

import pytest
import torch

from kvwatch.core.control import Mode
from tests.rig.parts import Mode as ForwardMode
from tests.rig.parts import Request
from tests.unit.hooks.test_ledger import SIZE, admit, said, start, steps

pytestmark = pytest.mark.usefixtures("without_sglang")


def once(engine, spoil):
    def spoil_once(given):
        engine.spoil_inputs = id
        spoil(given)

    engine.spoil_inputs = spoil_once


def take_the_others(name):
    """The victim's row comes first, and the other's last."""

    def spoil(given):
        column = getattr(given, name)
        column[0] = column[len(column) // 2]

    return spoil


def pair(**options):
    engine = start(**options)
    victim, other = admit(engine, "victim"), Request("other", [9] * 15, range(100, 300))
    engine.admit(other)
    steps(engine, 3)
    return engine, victim, other


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("drafts", [0, 2])
@pytest.mark.parametrize(
    ("name", "kind", "word"),
    [
        ("req_pool_indices", "foreign_page", "another row"),
        ("seq_lens", "foreign_page", "another length"),
        ("input_ids", "request_mismatch", "other tokens"),
        ("positions", "request_mismatch", "other positions"),
    ],
)
def test_a_row_with_anothers_input_is_failed_in_that_step(name, kind, word, drafts, overlap):
    engine, victim, other = pair(overlap=overlap, drafts=drafts)
    engine.drain()
    sent = len(victim.output_ids)

    once(engine, take_the_others(name))
    steps(engine, 3)

    (finding,) = engine.findings
    assert (finding.kind, finding.request_id, word in finding.detail) == (kind, "victim", True)
    assert (victim.finished_len, other.finished()) == (sent, False)
    assert engine.reporter.counters().checks["inputs"] == {"failed": 1}


def test_the_row_that_was_read_names_its_owner_with_all_its_tokens():
    engine, _, _ = pair()

    once(engine, take_the_others("req_pool_indices"))
    engine.step()

    exposure = engine.findings[0].exposure
    assert [(victim.request_id, victim.tokens) for victim in exposure.victims] == [("other", 14)]
    assert (exposure.unnamed_tokens, exposure.is_partial) == (0, False)


@pytest.mark.parametrize("earlier_steps", range(SIZE))
@pytest.mark.parametrize("drafts", [0, 2])
@pytest.mark.parametrize("in_the_table", [False, True])
def test_a_write_to_anothers_slot_fails_both(earlier_steps, drafts, in_the_table):
    engine, victim, other = pair(drafts=drafts)
    steps(engine, earlier_steps)

    def spoil(given):
        given.out_cache_loc[0] = engine.rows[other.kv.req_pool_idx, SIZE]
        if in_the_table:
            engine.rows[victim.kv.req_pool_idx, given.positions[0]] = given.out_cache_loc[0]

    once(engine, spoil)
    engine.step()

    assert [found[:2] for found in said(engine)] == [
        ("foreign_page", "victim"),
        ("late_write", "other"),
    ]
    assert victim.finished() and other.finished()


@pytest.mark.parametrize("position", range(12))
@pytest.mark.parametrize("drafts", [0, 2])
def test_any_one_entry_of_the_table_that_changes_is_found_in_the_next_step(position, drafts):
    engine, victim, other = pair(drafts=drafts)

    engine.rows[victim.kv.req_pool_idx, position] = engine.rows[other.kv.req_pool_idx, 1]
    engine.step()

    assert said(engine) == [("foreign_page", "victim", "other", True)]
    assert engine.served_wrongly == set()


@pytest.mark.parametrize("sharing", [False, True])
def test_the_pages_that_a_wrong_entry_hid_come_back_to_the_pool(sharing):
    engine, victim, other = pair(sharing=sharing)

    engine.rows[victim.kv.req_pool_idx, :SIZE] = engine.rows[other.kv.req_pool_idx, :SIZE]
    steps(engine, 2)

    held = -(-other.kv.kv_allocated_len // SIZE) * SIZE
    assert engine.allocator.available_size() == engine.allocator.size - held
    assert not other.finished()


def test_an_entry_that_is_wrong_from_the_start_is_found_in_the_first_step():
    engine = start()
    other, victim = admit(engine, "other"), Request("victim", [1] * 10, [7] * 9)
    engine.receive(victim)

    engine.rows[victim.kv.req_pool_idx, 2] = engine.rows[other.kv.req_pool_idx, 1]
    engine.step()

    assert said(engine) == [("foreign_page", "victim", "other", True)]


def test_a_cpu_takes_the_rows_of_a_large_batch_in_turn():
    engine, victim, other = pair()
    engine.kv.inputs._reader._entries = 5
    steps(engine, 20)
    assert said(engine) == []

    engine.rows[victim.kv.req_pool_idx, 1] = engine.rows[other.kv.req_pool_idx, 1]
    # Two rows of under 50 entries.
    steps(engine, 100 // 5)

    assert said(engine) == [("foreign_page", "victim", "other", True)]


def test_a_request_that_gets_anothers_sampled_token_is_failed_before_it_is_sent():
    engine, victim, other = pair()

    engine.spoil_result = lambda result: result.next_token_ids[:1].copy_(result.next_token_ids[-1])
    engine.step()

    assert said(engine) == [("request_mismatch", "victim", "other", True)]
    assert (victim.finished_len, other.finished()) == (4, False)


@pytest.mark.parametrize("mode", [Mode.ENFORCE, Mode.OBSERVE])
def test_a_chunk_from_wrong_tokens_is_served_to_nobody_though_it_is_cached_at_once(mode):
    engine = start(mode=mode)
    victim = Request("victim", [1] * 12, [7] * 9)
    once(engine, lambda given: given.input_ids.fill_(2))
    engine.admit(victim, chunk=8)
    assert said(engine) == [("request_mismatch", "victim", None, mode.blocks)]

    reader = admit(engine, "reader", token=1)

    assert reader.finished() is False
    found_it = [("unwritten_pages", "reader", "victim", False)]
    assert said(engine)[1:] == ([] if mode.blocks else found_it)


def test_one_who_has_hit_the_chunk_before_its_result_is_failed_too():
    engine = start(overlap=True)
    victim = Request("victim", [1] * 12, [7] * 9)
    once(engine, lambda given: given.input_ids.fill_(2))
    engine.admit(victim)
    engine.tree_cache.checkpoint(victim, up_to=12)

    admit(engine, "reader", token=1)
    engine.drain()

    assert [found[:2] for found in said(engine)] == [
        ("request_mismatch", rid) for rid in ("victim", "reader")
    ]


def test_an_entry_that_changes_beside_an_unseen_pass_is_found_by_the_sweep():
    engine, victim, other = pair(computes=False)
    once(engine, lambda given: setattr(given, "input_ids", None))

    engine.rows[victim.kv.req_pool_idx, :SIZE] = engine.rows[other.kv.req_pool_idx, :SIZE]
    steps(engine, 64)

    assert said(engine) == [("foreign_page", "victim", "other", True)]


def test_a_pass_that_no_hook_saw_is_counted_and_the_next_ones_are_checked():
    engine, victim, other = pair()
    once(engine, lambda given: setattr(given, "input_ids", None))
    steps(engine, 3)
    assert said(engine) == []

    engine.rows[victim.kv.req_pool_idx, 1] = engine.rows[other.kv.req_pool_idx, 1]
    engine.step()

    assert said(engine) == [("foreign_page", "victim", "other", True)]
    assert engine.reporter.counters().checks["inputs"] == {"pass_not_seen": 1}


@pytest.mark.parametrize("is_stale", [False, True])
def test_padding_may_write_only_to_page_zero(is_stale):
    engine, _, other = pair()

    def pad(given):
        for name, column in vars(given).items():
            if isinstance(column, torch.Tensor):
                setattr(given, name, torch.cat([column, column.new_zeros(3)]))
        given.out_cache_loc[-1] = engine.rows[other.kv.req_pool_idx, 1] * is_stale

    once(engine, pad)
    steps(engine, 2)

    assert said(engine) == [("late_write", "other", None, True)] * is_stale


@pytest.mark.parametrize("drafts", [0, 2])
@pytest.mark.parametrize(
    ("name", "place", "expected"),
    [
        ("input_ids", 0, ("request_mismatch", "victim")),
        ("positions", 0, ("request_mismatch", "victim")),
        ("out_cache_loc", -1, ("late_write", "other")),
    ],
)
def test_a_graph_is_judged_by_its_own_buffers(name, place, expected, drafts):
    engine, _, other = pair(graphs=True, drafts=drafts)
    assert said(engine) == []
    stale = int(engine.rows[other.kv.req_pool_idx, 1]) + 1000 * (name != "out_cache_loc")

    def spoil(buffers):
        getattr(buffers, name)[place] = stale

    engine.tp_worker.model_runner.decode_cuda_graph_runner.spoil = spoil
    engine.step()

    assert [found[:2] for found in said(engine)] == [expected]
    assert engine.reporter.counters().checks["inputs"] == {"failed": 1}


def test_the_last_step_of_a_request_that_has_ended_may_not_write_to_anothers_page():
    engine, ended, other = pair(overlap=True)
    ended.answer = ended.answer[: len(ended.output_ids) + 2]

    def spoil(given):
        given.out_cache_loc[0] = engine.rows[other.kv.req_pool_idx, 15]

    once(engine, spoil)
    steps(engine, 2)

    assert said(engine) == [("late_write", "other", None, True)]


def test_an_idle_ranks_draw_does_not_replace_that_of_the_pass_before():
    engine, _, _ = pair(overlap=True)
    engine.spoil_result = lambda result: result.next_token_ids[:1].copy_(result.next_token_ids[-1])
    engine.step()

    sampler = engine.tp_worker.model_runner.sampler
    idle = SimpleNamespace(forward_mode=ForwardMode("idle"), reqs=[])
    engine.hooks["launch"](lambda *_: sampler.forward(torch.zeros(0)), engine, idle)
    engine.drain()

    assert said(engine) == [("request_mismatch", "victim", "other", True)]
