import os
import re
from pathlib import Path

import psutil
import pytest

from kvwatch.lab import environment, system_libraries
from kvwatch.lab.process import LabError, Process, inherited_env, wait_until
from kvwatch.support import releases
from tests.engine.setups import VERSIONS


@pytest.fixture
def shell(tmp_path):
    started = []

    def shell(script):
        started.append(Process("the engine", ["sh", "-c", script], os.environ, tmp_path / "log"))
        wait_until(started[-1].output, "its first line", 10)
        return started[-1]

    yield shell
    for process in started:
        process.kill()


def test_a_crash_is_reported_with_its_error_while_the_engine_still_lingers(shell):
    process = shell("printf 'Scheduler hit an exception\nValueError: no room\n'; sleep 60")

    with pytest.raises(LabError, match=r"(?s)the engine crashed.*ValueError: no room"):
        process.check()


def test_a_restarted_engine_is_not_blamed_for_the_old_ones_log(shell):
    shell("echo Scheduler hit an exception").kill()

    restarted = shell("echo fired up; sleep 60")

    assert (restarted.check(), restarted.output()) == (None, "fired up\n")


def test_stopping_a_process_ends_its_children(shell):
    process = shell("sleep 60 & echo $!; wait")
    child = psutil.Process(int(process.output()))

    process.kill()

    def gone():
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(gone, "the child to end", 10)


def test_lab_processes_inherit_nothing_that_points_elsewhere(monkeypatch):
    names = {"KVWATCH_AGENT", "SGLANG_HOST_IP", "OTEL_EXPORTER_OTLP_ENDPOINT", "https_proxy"}
    for name in names:
        monkeypatch.setenv(name, "elsewhere")

    assert not names & set(inherited_env())


def test_a_library_that_cannot_be_had_is_named_with_its_package(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    required = {"libc.so.6": "libc6", "libabsent.so.1": "libabsent1"}

    with pytest.raises(LabError, match=r"libraries: libabsent.so.1 \(Debian: libabsent1\); apt"):
        system_libraries.provide(tmp_path, print, required)


def test_the_size_is_told_before_the_download_and_a_broken_build_starts_over(tmp_path, monkeypatch):
    monkeypatch.setenv("KVWATCH_LAB_CACHE", str(tmp_path))
    events = []

    def interrupted_uv(*arguments):
        events.append(f"found {len(list(tmp_path.rglob('python')))}")
        Path(arguments[-1], "bin", "python").mkdir(parents=True)
        raise KeyboardInterrupt

    monkeypatch.setattr(environment, "uv", interrupted_uv)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            environment.build("0.5.19", events.append)

    assert all("GB to download" in message for message in events[::2])
    assert events[1::2] == ["found 0"] * 2


@pytest.mark.parametrize("version", environment.versions())
def test_every_requirement_of_an_environment_is_pinned_by_name(version):
    text = (Path(environment.__file__).with_name("pins") / f"{version}.txt").read_text()
    pins = [line for line in text.splitlines() if not line.startswith("#")]

    assert f"sglang=={version}" in pins
    assert [pin for pin in pins if not re.fullmatch(r"[\w.-]+==[\w.]+( ;.*)?", pin)] == []


def test_each_pinned_version_is_known_to_the_hooks_and_has_its_real_engine_tests():
    pinned = {path.stem for path in Path(environment.__file__).with_name("pins").glob("*.txt")}

    assert pinned == set(VERSIONS)
    assert all(map(releases.is_known, pinned))
