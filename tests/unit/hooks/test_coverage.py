import dataclasses
import subprocess
import sys
from types import SimpleNamespace

import pytest

from kvwatch.core.control import Mode
from kvwatch.core.folder import Folder
from kvwatch.core.reports import Check
from kvwatch.engine_hooks.runtime import coverage, hooks
from kvwatch.engine_hooks.runtime.settings import Settings
from kvwatch.engine_hooks.sglang import plugin, targets, versions
from tests.unit.hooks.handlers import PARTS

ORDINARY = coverage.Transport(is_followed=True, known_pool=True, pipelined=False, split=False)


def covered(role="decode", missing=None, absent=None, known_version=True, **settings):
    """A hook that is `missing` did not attach. The release does not have one that is `absent`."""
    attached = {name: name != missing for name in targets.HOOKS if name != absent}
    return coverage.Coverage(
        role=role,
        known_version=known_version,
        settings=Settings(Folder.from_environment(), **settings),
        lacks_hook=lambda check: hooks.lacks(targets.HOOKS.values(), attached, role, check),
    )


def inactive(transport=(), **situation):
    rank = covered(**situation)
    moves = None if rank.role == "unified" else dataclasses.replace(ORDINARY, **dict(transport))
    checks = rank.of_handoffs(moves) | {Check.LATCH: rank.of_hooks(Check.LATCH)}
    return {check.value: why for check, why in checks.items() if why != "active"}


@pytest.mark.parametrize(
    ("situation", "checks", "reason"),
    [
        ({}, "", None),
        ({"role": "prefill"}, "", None),
        ({"role": "unified"}, "length checksum", "no_handoff"),
        ({"known_version": False}, "length checksum fake_transfer", "unknown_version"),
        ({"transport": {"known_pool": False}}, "checksum fake_transfer", "unknown_pool"),
        ({"transport": {"is_followed": False}}, "checksum", "unsupported_transport"),
        ({"transport": {"split": True}}, "checksum", "unsupported_parallelism"),
        ({"checksum": "off"}, "checksum", "checksum_off"),
        ({"missing": "gate"}, "length checksum fake_transfer", "hook_not_attached"),
        ({"missing": "send_row", "role": "prefill"}, "checksum", "hook_not_attached"),
        ({"missing": "pull"}, Check.LATCH.value, "hook_not_attached"),
    ],
)
def test_each_check_that_cannot_run_has_its_reason(situation, checks, reason):
    assert inactive(**situation) == dict.fromkeys(checks.split(), reason)


@pytest.mark.parametrize(
    ("situation", "reason"),
    [
        ({}, "active"),
        ({"ledger": False}, "ledger_off"),
        ({"known_version": False}, "unknown_version"),
        ({"obstacle": "hicache"}, "hicache"),
        ({"absent": "free"}, "hook_not_attached"),
        ({"absent": "start_restore"}, "active"),
        ({"length": "hook_not_attached"}, "hook_not_attached"),
        ({"length": "no_handoff", "role": "unified"}, "active"),
    ],
)
def test_the_ledger_runs_only_where_it_sees_everything(situation, reason):
    given = {"length": "active", "obstacle": None} | situation
    length, obstacle = given.pop("length"), given.pop("obstacle")

    assert covered(**given).of_ledger(length, obstacle) == reason


@pytest.mark.parametrize("value", ["0", "-1", "many", "10000", "\u0663"])
def test_a_bad_sweep_budget_is_named_and_the_default_used(monkeypatch, value):
    monkeypatch.setenv("KVWATCH_SWEEP_PAGES", value)

    settings = Settings.from_environment()

    assert settings.sweep_pages is None
    assert "KVWATCH_SWEEP_PAGES" in settings.problems[0]


@pytest.mark.parametrize(("version", "is_expected"), [("0.5.23", False), ("1.0.1", True)])
def test_a_missing_target_is_excused_only_in_a_release_from_before_it(
    monkeypatch, version, is_expected
):
    monkeypatch.setitem(sys.modules, "sglang", SimpleNamespace(__version__=version))

    assert bool(targets.named_target.__wrapped__(targets.HOOKS["start_restore"])) is is_expected


def test_only_versions_whose_source_was_checked_are_known():
    assert all(map(versions.is_known, ["0.5.19", "0.5.23.post1", "1.0.1+internal"]))
    assert not any(map(versions.is_known, ["0.5.18", "0.5.24", "1.0.2", "1.1.0", "dev", ""]))


def test_a_typo_in_the_environment_leaves_protection_on_and_is_named(monkeypatch):
    monkeypatch.setenv("KVWATCH_MODE", "of")
    monkeypatch.setenv("KVWATCH_CHECKSUM", " Full\n")

    settings = Settings.from_environment()

    assert (settings.mode, settings.checksum) == (Mode.BLOCK, "full")
    assert settings.problems == (
        "KVWATCH_MODE=of is not one of observe, block, enforce, off; using block",
    )


@pytest.mark.parametrize(("mode", "times"), [("off", 0), ("observe", 1)])
def test_mode_off_attaches_nothing(monkeypatch, mode, times):
    registered = []
    monkeypatch.setenv("KVWATCH_MODE", mode)
    monkeypatch.setattr(targets, "register", lambda hook, *_: registered.append(hook))

    plugin.install()

    assert len(registered) == times


def test_every_target_has_a_handler_and_every_handler_a_target():
    methods = [
        name for part in PARTS for name in vars(part) if name.startswith(("before_", "after_"))
    ]

    assert {name.split("_", 1)[1] for name in methods} == set(targets.HOOKS)


def test_the_agent_never_imports_torch():
    script = "import sys, kvwatch.agent.daemon, kvwatch.cli.main; sys.exit('torch' in sys.modules)"

    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
