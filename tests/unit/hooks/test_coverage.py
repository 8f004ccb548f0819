import subprocess
import sys
from types import SimpleNamespace

import pytest

from kvwatch.core.control import Mode
from kvwatch.core.reports import Check
from kvwatch.engine_hooks.runtime import hooks
from kvwatch.engine_hooks.runtime.settings import Settings
from kvwatch.engine_hooks.sglang import compatibility, plugin, targets
from kvwatch.support import coverage, releases
from tests.unit.hooks.handlers import OPTIONAL_PARTS, PARTS

_HANDOFF, _LEDGER = "length checksum metadata fake_transfer", "ownership seals inputs"
_HICACHE = {"enable_hierarchical_cache": True}


def inactive(role="decode", release="1.0.1", missing=None, options=(), choices=(), **traits):
    """A hook that is `missing` did not attach."""
    attached = {name: name != missing for name in targets.HOOKS}
    checks = coverage.Coverage(
        launch=coverage.Launch(role=role, release=release, options=dict(options), **traits),
        lacks_hook=lambda check: hooks.lacks(targets.HOOKS.values(), attached, role, check),
        **dict(choices),
    ).checks()
    return {check.value: why for check, why in checks.items() if why != "active"}


@pytest.mark.parametrize(
    ("situation", "checks", "reason"),
    [
        ({}, "", None),
        ({"role": "prefill"}, "", None),
        ({"role": "unified"}, "length checksum", "no_handoff"),
        ({"release": None}, f"{_HANDOFF} {_LEDGER}", "unknown_version"),
        (
            {"choices": {"is_provisional": True, "scrub": True}},
            "blocking fake_transfer scrub",
            "unknown_version",
        ),
        ({"pool": None}, f"checksum fake_transfer {_LEDGER}", "unknown_pool"),
        (
            {"options": {"kv_cache_dtype": "nvfp4"}},
            f"checksum fake_transfer {_LEDGER}",
            "unknown_pool",
        ),
        ({"cache": "HiRadixCache"}, _LEDGER, "unknown_cache"),
        (
            {"options": {"disaggregation_transfer_backend": "ascend"}},
            "checksum",
            "unsupported_transport",
        ),
        (
            {"options": {"pp_size": 2, "speculative_algorithm": "eagle"}},
            "inputs",
            "speculative_decoding",
        ),
        ({"options": {"speculative_algorithm": "DFLASH"}}, "inputs", "speculative_decoding"),
        ({"options": {"speculative_algorithm": "EAGLE"}}, "", None),
        ({"options": {"pp_size": 2, "dcp_size": 2}}, "inputs", "unsupported_parallelism"),
        ({"missing": "run_model"}, "inputs", "hook_not_attached"),
        (
            {"options": {"dcp_size": 2}, "release": "0.5.23"},
            f"checksum {_LEDGER}",
            "unsupported_parallelism",
        ),
        (
            {"options": {"enable_kv_cache_sharding": True}},
            f"checksum {_LEDGER}",
            "unsupported_parallelism",
        ),
        ({"options": {"speculative_algorithm": "a_plugins"}}, _LEDGER, "speculative_decoding"),
        ({"options": _HICACHE | {"hicache_storage_backend": "file"}}, "", None),
        (
            {"options": _HICACHE | {"hicache_storage_backend": "hf3fs"}},
            "storage_seals",
            "unsupported_storage",
        ),
        ({"options": _HICACHE, "release": "0.5.23"}, f"{_LEDGER} host_seals", "hicache"),
        ({"options": _HICACHE, "pool": coverage.RECURRENT_POOL}, "state_ownership", "hicache"),
        ({"options": {"enable_lmcache": True}}, _LEDGER, "hicache"),
        ({"pool": coverage.WINDOW_POOL, "release": "0.5.19"}, "state_ownership", "handoff_only"),
        ({"pool": coverage.V4_POOL, "has_plain_state": False}, "state_ownership", "handoff_only"),
        ({"choices": {"checksum": False}}, "checksum seals", "checksum_off"),
        ({"choices": {"ledger": False}}, _LEDGER, "ledger_off"),
        ({"missing": "gate"}, f"{_HANDOFF} {_LEDGER}", "hook_not_attached"),
        ({"missing": "gate_stage"}, "handoff_blocking", "hook_not_attached"),
        ({"missing": "send_row", "role": "prefill"}, "checksum", "hook_not_attached"),
        ({"missing": "from_host"}, _LEDGER, "hook_not_attached"),
        ({"missing": "pull"}, Check.LATCH.value, "hook_not_attached"),
    ],
)
def test_each_check_that_cannot_run_has_its_reason(situation, checks, reason):
    assert inactive(**situation) == dict.fromkeys(checks.split(), reason)


@pytest.mark.parametrize(
    ("found", "fits"),
    [
        ("self, req, size=, *, flush=", True),
        ("self, req, size=, owner=, *, flush=, trace=", True),
        ("self, req, size=, *, flush=, **more", True),
        ("self, req, owner=, size=, *, flush=", False),
        ("self, request, size=, *, flush=", False),
        ("self, req, size=, *, flush=, needed", False),
        ("self, req, size=", False),
        (None, False),
    ],
)
def test_a_target_fits_if_it_has_only_gained_optional_parameters(found, fits):
    assert compatibility.fits("self, req, size=, *, flush=", found) is fits


def test_the_newest_release_has_a_signature_for_every_hook():
    recorded = compatibility.recorded()[releases.NEWEST]

    # The class of these depends on the model, and their arguments are not read by name.
    unnamed = ("run_worker", "run_model", "draw")
    for hook in (h for h in targets.HOOKS.values() if not h.until and h.name not in unnamed):
        assert {*hook.methods, hook.target} & set(recorded), hook.name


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
    assert all(map(releases.is_known, ["0.5.19", "0.5.23.post1", "1.0.1+internal"]))
    assert not any(map(releases.is_known, ["0.5.18", "0.5.24", "1.0.2", "1.1.0", "dev", ""]))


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
        name
        for part in (*PARTS, *OPTIONAL_PARTS)
        for name in vars(part)
        if name.startswith(("before_", "after_"))
    ]

    assert {name.split("_", 1)[1] for name in methods} == set(targets.HOOKS)


def test_the_agent_never_imports_torch():
    script = "import sys, kvwatch.agent.daemon, kvwatch.cli.main; sys.exit('torch' in sys.modules)"

    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
