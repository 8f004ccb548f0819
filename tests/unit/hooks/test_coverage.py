import dataclasses
import subprocess
import sys

import pytest

from kvwatch.core.modes import Mode
from kvwatch.core.reports import Check
from kvwatch.engine_hooks import compat, coverage, plugin
from kvwatch.engine_hooks.settings import Settings

ORDINARY = compat.Transport(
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
        {hook: hook != missing for hook in compat.TARGETS},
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
        ({"backend": "nixl"}, "checksum", "unsupported_transport"),
        ({"split": True}, "checksum", "unsupported_parallelism"),
        ({"checksum_on": False}, "checksum", "checksum_off"),
        ({"missing": "gate"}, "length checksum fake_transfer", "hook_not_attached"),
        ({"missing": "send_row", "role": "prefill"}, "checksum", "hook_not_attached"),
        ({"missing": "pull"}, Check.LATCH.value, "hook_not_attached"),
    ],
)
def test_each_check_that_cannot_run_has_its_reason(situation, checks, reason):
    assert inactive(**situation) == dict.fromkeys(checks.split(), reason)


def test_only_versions_whose_source_was_checked_are_known():
    assert all(map(compat.is_known, ["0.5.19", "0.5.23.post1", "1.0.1+internal"]))
    assert not any(map(compat.is_known, ["0.5.18", "0.5.24", "1.0.2", "1.1.0", "dev", ""]))


def test_a_typo_in_the_environment_leaves_protection_on_and_is_named(monkeypatch):
    monkeypatch.setenv("KVWATCH_MODE", "of")
    monkeypatch.setenv("KVWATCH_CHECKSUM", " Full\n")

    settings = Settings.from_environment()

    assert (settings.mode, settings.checksum) == (Mode.ENFORCE, "full")
    assert settings.problems == (
        "KVWATCH_MODE=of is not one of observe, block, enforce, off; using enforce",
    )


@pytest.mark.parametrize(("mode", "hooks"), [("off", []), ("observe", list(compat.TARGETS))])
def test_mode_off_attaches_nothing(monkeypatch, mode, hooks):
    registered = []
    monkeypatch.setenv("KVWATCH_MODE", mode)
    monkeypatch.setattr(compat, "register", lambda hook, _wrapper: registered.append(hook))

    plugin.install()

    assert registered == hooks


def test_every_target_has_a_handler_and_every_handler_a_target():
    methods = [name for name in vars(plugin._Hooks) if name.startswith(("before_", "after_"))]

    assert {name.split("_", 1)[1] for name in methods} == set(compat.TARGETS)


def test_the_agent_never_imports_torch():
    script = "import sys, kvwatch.agent.daemon, kvwatch.cli.main; sys.exit('torch' in sys.modules)"

    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
