import dataclasses
import subprocess
import sys
from types import SimpleNamespace

import pytest

from kvwatch.core.modes import Mode
from kvwatch.core.reports import Check
from kvwatch.engine_hooks import coverage, plugin
from kvwatch.engine_hooks.compat import targets, transports
from kvwatch.engine_hooks.front_end_hooks import FrontEndHooks
from kvwatch.engine_hooks.ledger.hooks import LedgerHooks
from kvwatch.engine_hooks.rank_hooks import RankHooks
from kvwatch.engine_hooks.settings import Settings

HOOKS = {*targets.TARGETS, *targets.LATE}
ORDINARY = transports.Transport(
    backend="mooncake",
    kv_args=None,
    metadata=None,
    page_size=1,
    device="cpu",
    known_pool=True,
    pipelined=False,
    split=False,
)


def inactive(role="decode", missing=None, known_version=True, checksum_on=True, **transport):
    checks = coverage.assess(
        role,
        None if role == "unified" else dataclasses.replace(ORDINARY, **transport),
        {hook: hook != missing for hook in HOOKS},
        known_version=known_version,
        checksum_on=checksum_on,
    )
    return {check.value: why for check, why in checks.items() if why != "active"}


@pytest.mark.parametrize(
    ("situation", "checks", "reason"),
    [
        ({}, "", None),
        ({"role": "prefill"}, "", None),
        ({"role": "unified"}, "length checksum", "no_handoff"),
        ({"known_version": False}, "length checksum fake_transfer", "unknown_version"),
        ({"known_pool": False}, "checksum fake_transfer", "unknown_pool"),
        ({"backend": "nixl"}, "", None),
        ({"backend": "ascend"}, "checksum", "unsupported_transport"),
        ({"split": True}, "checksum", "unsupported_parallelism"),
        ({"checksum_on": False}, "checksum", "checksum_off"),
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
        ({"ledger_on": False}, "ledger_off"),
        ({"known_version": False}, "unknown_version"),
        ({"obstacle": "hicache"}, "hicache"),
        ({"hooks": dict.fromkeys(HOOKS - {"free"}, True)}, "hook_not_attached"),
        ({"hooks": dict.fromkeys(HOOKS - {"start_restore"}, True)}, "active"),
        ({"checks": {Check.LENGTH: "hook_not_attached"}}, "hook_not_attached"),
        ({"checks": {Check.LENGTH: "no_handoff"}, "role": "unified"}, "active"),
    ],
)
def test_the_ledger_runs_only_where_it_sees_everything(situation, reason):
    ordinary = {"checks": {Check.LENGTH: "active"}, "role": "decode", "obstacle": None}
    ordinary |= {"hooks": dict.fromkeys(HOOKS, True), "known_version": True, "ledger_on": True}

    assert coverage.assess_ledger(**ordinary | situation) == reason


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

    assert bool(targets._target.__wrapped__("start_restore")) is is_expected


def test_only_versions_whose_source_was_checked_are_known():
    assert all(map(targets.is_known, ["0.5.19", "0.5.23.post1", "1.0.1+internal"]))
    assert not any(map(targets.is_known, ["0.5.18", "0.5.24", "1.0.2", "1.1.0", "dev", ""]))


def test_a_typo_in_the_environment_leaves_protection_on_and_is_named(monkeypatch):
    monkeypatch.setenv("KVWATCH_MODE", "of")
    monkeypatch.setenv("KVWATCH_CHECKSUM", " Full\n")

    settings = Settings.from_environment()

    assert (settings.mode, settings.checksum) == (Mode.BLOCK, "full")
    assert settings.problems == (
        "KVWATCH_MODE=of is not one of observe, block, enforce, off; using block",
    )


@pytest.mark.parametrize(("mode", "hooks"), [("off", []), ("observe", list(targets.TARGETS))])
def test_mode_off_attaches_nothing(monkeypatch, mode, hooks):
    registered = []
    monkeypatch.setenv("KVWATCH_MODE", mode)
    monkeypatch.setattr(targets, "register", lambda hook, *_: registered.append(hook))

    plugin.install()

    assert registered == hooks


def test_every_target_has_a_handler_and_every_handler_a_target():
    methods = [
        name
        for name in vars(FrontEndHooks) | vars(RankHooks) | vars(LedgerHooks)
        if name.startswith(("before_", "after_"))
    ]

    assert {name.split("_", 1)[1] for name in methods} == HOOKS


def test_the_agent_never_imports_torch():
    script = "import sys, kvwatch.agent.daemon, kvwatch.cli.main; sys.exit('torch' in sys.modules)"

    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
