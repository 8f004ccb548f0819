"""A fork is judged by the release that it matches, whatever it calls itself."""

import sys
from types import SimpleNamespace

import pytest

from kvwatch.engine_hooks.runtime.settings import Settings
from kvwatch.engine_hooks.sglang import plugin, targets
from tests.unit.hooks.handoffs import Thing, spooled
from tests.unit.samples import facts


@pytest.mark.parametrize(
    ("version", "assumed", "is_reported"),
    [
        ("0.5.22+acme", None, False),
        ("v0.5.22", None, False),
        ("0.5.23.dev41+gabc", None, False),
        ("0.5.23rc1", None, False),
        ("0.0.0", None, False),
        ("0.0.0", "0.5.22", False),
        ("1.0.1+acme", "0.5.22", False),
        ("0.5.23.post1+acme", None, True),
        ("1.0.1.dev3", None, True),
        ("0.0.0", "1.0.1", True),
    ],
)
def test_the_engines_checksum_is_believed_only_from_0_5_23(
    folder, reporter, version, assumed, is_reported
):
    reporter.facts = facts(version=version)
    hook = plugin.build(Settings(folder, assumed_version=assumed), reporter).dispatcher.wrapper(
        "engine_checksum"
    )

    hook(lambda *_: None, "scheduler", Thing(rid="retracted"), "mismatch")

    assert [f["kind"] for f in spooled(reporter, folder)] == ["checksum_mismatch"] * is_reported
    assert reporter.counters().checks == {"engine_checksum": {"failed": 1}}


@pytest.mark.parametrize(
    ("version", "assumed", "hook", "wanted"),
    [
        ("7.0.0", "0.5.22", "start_restore", None),
        ("0.0.0", "1.0.1", "start_restore", "start_restore_kv_cache"),
        ("0.5.23.dev41", None, "send_abort", "send_output"),
        ("0.0.0", "1.0.1", "grpc", None),
        ("0.5.23", None, "grpc", "serve_grpc"),
    ],
)
def test_a_fork_is_expected_to_have_the_targets_of_its_release(
    monkeypatch, version, assumed, hook, wanted
):
    monkeypatch.setitem(sys.modules, "sglang", SimpleNamespace(__version__=version))

    target = targets.named_target.__wrapped__(targets.HOOKS[hook], assumed)

    assert (target and target.rpartition(".")[2]) == wanted
