"""The lab's commands, each with engines of its own."""

import contextlib
import signal
import subprocess
import sys

import psutil
import pytest

from kvwatch.lab import customers
from kvwatch.lab.process import wait_until

KVWATCH = [sys.executable, "-m", "kvwatch"]


@pytest.fixture(autouse=True)
def _alone(_running):
    while _running:
        _running.pop().close()


def as_in_a_terminal():
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def processes_in(folder):
    """Every lab process has the lab's folder as its working directory."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.cwd() == str(folder):
                found.append(process)
    return found


def test_the_demo_shows_the_leak_and_stops_it(tmp_path):
    done = subprocess.run([*KVWATCH, "demo", "--folder", tmp_path], capture_output=True, text=True)

    assert done.returncode == 0, done.stdout + done.stderr
    observed, enforced = done.stdout.split("kvwatch mode enforce")
    answer = [line for line in observed.splitlines() if "Bob gets HTTP 200" in line][-1]
    assert customers.SECRET in answer
    assert "The canary reports a leak, by acceptance" in observed
    assert "no token" in enforced
    assert "unwritten_pages: 1503 tokens reserved, 1 written" in enforced
    assert "The model is disabled" in enforced
    assert "walnut" not in enforced
    wait_until(lambda: not processes_in(tmp_path), "the lab's processes to end", 10)


def test_a_crashed_engine_is_reported_with_its_own_error(tmp_path):
    command = [*KVWATCH, "lab", "up", "--folder", tmp_path, "--single-node"]
    command += ["--engine-arg=--no-such-flag"]

    done = subprocess.run(command, capture_output=True, text=True, timeout=1200)

    assert done.returncode == 1
    assert "unrecognized arguments: --no-such-flag" in done.stderr
    wait_until(lambda: not processes_in(tmp_path), "the lab's processes to end", 10)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_an_interrupted_lab(tmp_path, stop):
    command = [*KVWATCH, "lab", "up", "--folder", tmp_path]
    with subprocess.Popen(command, preexec_fn=as_in_a_terminal) as lab:
        try:
            wait_until(lambda: len(processes_in(tmp_path)) >= 2, "the engines to start", 1200)
            lab.send_signal(stop)
            assert lab.wait(30) == {signal.SIGINT: 130, signal.SIGKILL: -9}[stop]
        finally:
            lab.kill()

    wait_until(lambda: not processes_in(tmp_path), "the lab's processes to end", 10)
