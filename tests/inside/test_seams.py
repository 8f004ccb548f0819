"""What the lab cannot run: other transports, the engine's own detectors, unfollowed options."""

import importlib
import inspect
import pkgutil
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import sglang
import torch
from sglang.srt.runtime_context import get_context

from kvwatch.core.control import Mode
from kvwatch.core.folder import Folder
from kvwatch.engine_hooks.runtime.settings import Settings
from kvwatch.engine_hooks.sglang import memory, plugin, targets, transports
from tests.rig.scheduler import Recorder
from tests.unit.samples import facts


@pytest.mark.parametrize("transport", transports.FOLLOWED)
def test_each_transports_calls_give_the_peer_the_pages_and_the_row(transport, monkeypatch):
    """MORI needs an AMD GPU, so its library is absent and only its connection code is loaded."""
    for name in ("mori", "mori.cpp", "mori.io"):
        monkeypatch.setitem(sys.modules, name, mock.MagicMock())
    module = importlib.import_module(f"sglang.srt.disaggregation.{transport}.conn")
    manager = object.__new__(getattr(module, f"{transport.capitalize()}KVManager"))
    peer = SimpleNamespace(engine_key="peer", mooncake_session_id="peer", dst_aux_index=5)
    values = {"req": peer, "peer_info": peer, "peer_name": "peer", "mooncake_session_id": "peer"}
    values |= {"prefill_kv_indices": [1], "dst_kv_indices": [2]}
    values |= {"prefill_aux_index": 4, "dst_aux_index": 5}

    def arguments(method):
        return [values.get(name) for name in inspect.signature(method).parameters]

    assert transports.pages_sent(manager, *arguments(manager.send_kvcache)) == ("peer", [1], [2])
    assert transports.row_sent(manager, *arguments(manager.send_aux)) == ("peer", 4, 5)
    offer = getattr(module, f"{transport.capitalize()}KVReceiver").send_metadata
    assert list(inspect.signature(offer).parameters)[1:4] == [
        "kv_indices",
        "aux_index",
        "state_indices",
    ]


def hooked(hook):
    reporter = Recorder(Mode.ENFORCE)
    reporter.facts = facts(version=sglang.__version__)
    wrapper = plugin.build(Settings(Folder.from_environment()), reporter).dispatcher.wrapper(hook)
    return reporter, wrapper, pkgutil.resolve_name(targets.HOOKS[hook].target)


def test_a_violation_of_the_engines_canary_is_passed_on_without_its_tokens(monkeypatch):
    from sglang.srt.kv_canary.runner import violation_reporter as canary

    reporter, wrapper, original = hooked("engine_canary")
    monkeypatch.setattr(canary, "_format_violation", lambda **named: wrapper(original, **named))
    ring = torch.full((4, 8), 424242)
    ring[:, 0] = 0
    log = SimpleNamespace(violation_write_index=torch.tensor(2), violation_ring=ring)
    engines_own = canary.ViolationReporter(
        config=SimpleNamespace(mode=canary.CanaryMode.LOG),
        device_state=SimpleNamespace(violation_log=log),
    )

    engines_own.log_or_raise_violation(outer_step_counter=1)

    assert [finding.kind for finding in reporter.findings] == ["checksum_mismatch"]
    assert reporter.counters().checks == {"engine_canary": {"failed": 2}}
    assert "424242" not in repr(reporter.findings)


def test_a_mismatch_of_the_engines_checksum_is_passed_on_where_it_has_one(monkeypatch):
    if sglang.__version__ in ("0.5.19", "0.5.20"):
        assert targets.named_target(targets.HOOKS["engine_checksum"]) is None
        return
    from sglang.srt.disaggregation import decode

    monkeypatch.setattr(decode, "release_kv_cache", mock.Mock(), raising=False)
    reporter, wrapper, original = hooked("engine_checksum")
    req = mock.Mock(rid="bad")

    wrapper(original, mock.Mock(), req, "KV checksum mismatch")

    assert reporter.counters().checks == {"engine_checksum": {"failed": 1}}
    expected = [] if sglang.__version__ == "0.5.22" else [("checksum_mismatch", "bad", True)]
    assert [(f.kind, f.request_id, f.blocked) for f in reporter.findings] == expected


@pytest.mark.parametrize(
    ("option", "value", "reason"),
    [
        ("speculative_algorithm", "A_PLUGINS_OWN", "speculative_decoding"),
        ("enable_hierarchical_cache", True, "hicache"),
        ("disaggregation_decode_enable_offload_kvcache", True, "offload"),
        ("pp_size", 2, "unsupported_parallelism"),
        ("attn_cp_size", 2, "unsupported_parallelism"),
        ("dcp_size", 2, "unsupported_parallelism"),
        ("dp_size", 2, "unknown_pool"),
    ],
)
def test_options_that_the_ledger_cannot_follow_go_by_the_engines_own_names(option, value, reason):
    """Data parallelism is no obstacle, so it gets as far as this stand-in's pool."""
    options = get_context().resolved_server_args_dict()
    scheduler = mock.Mock(model_config=mock.Mock(is_encoder_decoder=False))

    assert option in options
    assert memory.obstacle(scheduler, options | {option: value}) == reason
