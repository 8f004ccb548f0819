import os

import torch
from hypothesis import settings
from hypothesis.stateful import run_state_machine_as_test
from sglang.srt.mem_cache.allocator.paged import PagedTokenToKVPoolAllocator
from sglang.srt.mem_cache.allocator.token import TokenToKVPoolAllocator

from tests.rig.histories import PAGES, Histories


class OnRealAllocators(Histories):
    def make_allocator(self, page_size, pool, sorts):
        if page_size == 1:
            return TokenToKVPoolAllocator(PAGES, torch.int64, "cpu", pool, sorts)
        size = PAGES * page_size
        return PagedTokenToKVPoolAllocator(size, page_size, torch.int64, "cpu", pool, sorts)


def test_random_histories_give_no_miss_and_no_false_finding():
    examples = int(os.environ.get("HISTORIES", "40"))
    budget = settings(max_examples=examples, stateful_step_count=25)

    run_state_machine_as_test(OnRealAllocators, settings=budget)
