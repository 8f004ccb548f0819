import itertools
import threading
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kvwatch.core.stamp import PromptId
from kvwatch.detectors.device import checksum, digest_twins
from kvwatch.detectors.device.streams import InlineStream
from tests.unit.hooks.devices import PAGES, LateStream, Memory, copy_pages

PROMPT = PromptId(0x12345678, 20)
USED = [9, 3, 40, 41, 63]
both_depths = pytest.mark.parametrize("full", [False, True], ids=["sampled", "full"])


def digest(memory, pages=USED, *, full, prompt=PROMPT, position=0):
    span = memory.buffers.kv_span(pages, position)
    total = memory.buffers.checksum([span], prompt, full=full).wait()
    return checksum.finish(memory.buffers.kv_layout, total)


@both_depths
def test_the_same_bytes_in_other_pages_of_another_pool_give_the_same_checksum(full):
    prefill, decode = Memory(seed=1), Memory(seed=2)
    copy_pages(prefill.kv, USED, decode.kv, range(5))

    assert digest(prefill, full=full) == digest(decode, range(5), full=full)


@pytest.mark.parametrize("byte", [0, -1])
def test_the_sampled_checksum_touches_both_ends_of_every_page_of_every_buffer(byte):
    memory = Memory()
    seen = {digest(memory, full=False)}

    for buffer, page in itertools.product(memory.kv, USED):
        buffer[page, byte] ^= 1
        seen.add(digest(memory, full=False))

    assert len(seen) == 1 + len(memory.kv) * len(USED)


def test_over_many_prompts_the_sampled_checksum_reaches_every_word_of_each_token():
    intact, damaged = Memory(), Memory()
    # Each of the two wide buffers reads two of the four tokens.
    for word in range(8):
        damaged.kv[word // 4][9, 8 * word] ^= 1
        assert any(
            digest(intact, full=False, prompt=prompt) != digest(damaged, full=False, prompt=prompt)
            for prompt in (PromptId(crc, 20) for crc in range(8))
        )
        damaged.kv[word // 4][9, 8 * word] ^= 1


@pytest.mark.parametrize("page_bytes", [16, 12, 6, 5])
def test_the_full_checksum_sees_every_bit_whatever_the_page_size(page_bytes):
    memory = Memory([page_bytes])
    intact = digest(memory, full=True)

    for byte, bit in itertools.product(range(page_bytes), range(8)):
        memory.kv[0][40, byte] ^= 1 << bit
        assert digest(memory, full=True) != intact
        memory.kv[0][40, byte] ^= 1 << bit


@pytest.mark.parametrize("page_bytes", [64, 1 << 15])
def test_the_full_checksum_sees_two_words_change_places(page_bytes):
    memory = Memory([page_bytes])
    intact, words = digest(memory, full=True), memory.kv[0][40].view(torch.int64)

    words[[2, 3]] = words[[3, 2]]

    assert digest(memory, full=True) != intact


@both_depths
def test_pages_that_were_not_sent_do_not_count(full):
    memory = Memory()
    before = digest(memory, full=full)

    for buffer in memory.kv:
        buffer[sorted({*range(PAGES)} - {*USED})] = 0

    assert digest(memory, full=full) == before


@both_depths
def test_it_is_bound_to_order_position_buffer_and_prompt(full):
    memory, swapped = Memory(), Memory()
    copy_pages(memory.kv[:2], USED, swapped.kv[1::-1], USED)

    values = [
        digest(memory, full=full),
        digest(memory, USED[::-1], full=full),
        digest(memory, position=1, full=full),
        digest(swapped, full=full),
        digest(memory, prompt=PromptId(PROMPT.crc + 24, 20), full=full),
        digest(memory, prompt=PromptId(PROMPT.crc, 21), full=full),
    ]

    assert len(set(values)) == len(values)


@both_depths
def test_zeroed_pages_do_not_pass_for_fewer_pages(full):
    memory = Memory()
    memory.buffers.zero(USED[-1:], None)

    assert digest(memory, full=full) != digest(memory, USED[:-1], full=full)


@given(cuts=st.sets(st.integers(0, 5)), block_words=st.integers(9, 60), full=st.booleans())
def test_neither_chunks_nor_blocks_change_the_value(cuts, block_words, full):
    memory = Memory()
    chunks = itertools.pairwise(sorted({0, 5, *cuts}))
    spans = [memory.buffers.kv_span(USED[first:end], first) for first, end in chunks]

    with mock.patch.object(digest_twins, "_GATHER_WORDS", block_words):
        jobs = (checksum.ChecksumJob(InlineStream(), [span], PROMPT, full=full) for span in spans)
        total = sum(job.wait() for job in jobs)

    assert checksum.finish(memory.buffers.kv_layout, total) == digest(memory, full=full)


def test_algorithm_2_never_changes():
    """Mixed fleets compare these values, so a new value needs a new `ALGORITHM`."""
    memory = Memory()
    for number, buffer in enumerate(memory.kv):
        buffer.view(-1).copy_((torch.arange(buffer.numel()) * 7 + number) % 251)

    values = [digest(memory, full=full) for full in (False, True)]

    assert [(value.layout, value.value) for value in values] == [
        (2761325955, 153402931721509),
        (2761325955, 182446735560149),
    ]


def test_empty_buffers_are_never_read():
    memory = Memory([64, 0, 64])

    assert [len(group.ordinals) for group in memory.buffers.kv.buffers.groups] == [2]
    assert digest(memory, full=True) != digest(memory, USED[::-1], full=True)


@pytest.mark.parametrize("page", [-1, PAGES, 2**40])
def test_a_page_outside_the_pool_never_reaches_the_device(page):
    pool = Memory().buffers

    with pytest.raises(IndexError, match="outside the pool"):
        pool.kv_span([1, page])
    with pytest.raises(IndexError, match="outside the pool"):
        pool.zero([page], None)


def test_pools_of_different_shapes_have_different_layouts():
    assert Memory([64, 64]).buffers.kv_layout != Memory([32, 32]).buffers.kv_layout


def test_a_job_is_one_piece_of_work_and_polling_waits_only_as_long_as_it_may():
    memory, stream = Memory(), LateStream()
    job = checksum.ChecksumJob(stream, [memory.buffers.kv_span(USED * 10)], PROMPT, full=True)

    assert (job.poll(), job.poll(0.001), len(stream.queue)) == (None, None, 1)
    threading.Timer(0.01, stream.finish).start()
    total = job.poll(30)

    assert checksum.finish(memory.buffers.kv_layout, total) == digest(memory, USED * 10, full=True)
    assert stream.waits == 0
