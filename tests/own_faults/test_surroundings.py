"""The agent, the shared folder or the clock fails. The engine serves on, and `blind` says why."""

import time

import psutil
import pytest

from kvwatch.agent.checks.self_check import CLOCK_JUMPED, FOLDER_FAILS, FROZEN
from kvwatch.lab.process import wait_until
from tests.own_faults.site import FROZEN_AFTER_S
from tests.services.wall_clock import HOUR_S, YEAR_S


def test_the_agent_is_frozen(site):
    agent, began = psutil.Process(site.agent.process.pid), time.monotonic()
    agent.suspend()
    try:
        site.assert_serves()
        time.sleep(max(0, began + FROZEN_AFTER_S + 1 - time.monotonic()))
    finally:
        agent.resume()

    site.assert_only_blind(FROZEN)
    assert len(site.findings()) == 1


@pytest.mark.parametrize(
    ("fail", "mend", "cause"),
    [("make_read_only", "make_writable", "Read-only file system"), ("fill", "empty", "No space")],
)
def test_the_shared_folder_fails(site, fail, mend, cause):
    site.agent.process.kill()  # or it would take this fault for the last test's
    site.agent.start()
    getattr(site.disk, fail)()
    try:
        site.assert_only_blind(FOLDER_FAILS)
        if fail == "fill":  # the agent has given up the room that it had in reserve
            site.disk.fill()
        site.assert_serves()
        decode = site.lab.processes["decode"]
        wait_until(lambda: cause in decode.output(), "the engine to log it", 20)
    finally:
        getattr(site.disk, mend)()

    # The engine's own finding has waited in its memory.
    site.assert_only_blind("cannot write to", cause)


@pytest.mark.parametrize(
    ("whose", "detail"), [("engine", "the engine's clock jumped"), ("agent", CLOCK_JUMPED)]
)
def test_a_clock_jumps(site, whose, detail):
    clock = site.clocks[whose]
    try:
        for jump_s in (3 * HOUR_S, -YEAR_S):
            clock.jump(jump_s)
            site.assert_serves()
            site.assert_only_blind(detail)
            site.forget_findings()
    finally:
        clock.jump(-clock.lead_s)
        time.sleep(1.5)  # or the next test would get this jump's finding
