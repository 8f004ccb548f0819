import os

import pytest
from hypothesis import settings
from hypothesis.stateful import run_state_machine_as_test

from tests.rig.histories import PAGES, Histories
from tests.rig.parts import Allocator


class OnTheStandIn(Histories):
    def make_allocator(self, page_size, pool, _sorts):
        return Allocator(PAGES, page_size, pool)


@pytest.mark.usefixtures("without_sglang")
def test_random_histories_give_no_miss_and_no_false_finding():
    run_state_machine_as_test(
        OnTheStandIn,
        settings=settings(
            max_examples=int(os.environ.get("HISTORIES", "80")), stateful_step_count=25
        ),
    )
