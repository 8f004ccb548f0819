"""What the lab cannot run: other transports, the engine's own detectors, unfollowed options."""

import importlib
import inspect
import pkgutil
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import sglang
import torch
from sglang.srt.runtime_context import get_context

from kvwatch.core.control import Mode
from kvwatch.core.folder import Folder
from kvwatch.core.stamp import PromptId, Stamp
from kvwatch.detectors.device import checksum
from kvwatch.detectors.device.streams import InlineStream
from kvwatch.detectors.handoff import parts
from kvwatch.engine_hooks.runtime.settings import Settings
from kvwatch.engine_hooks.sglang import compatibility, plugin, targets, transports
from kvwatch.support import coverage, flags, releases
from tests.rig.scheduler import Recorder
from tests.unit.hooks.devices import PAGE_SIZE, Memory, copy_pages
from tests.unit.samples import facts


@pytest.mark.parametrize("transport", coverage.TRANSPORTS)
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


newest = pytest.mark.skipif(sglang.__version__ != releases.NEWEST, reason="only the newest has all")


@newest
def test_options_that_decide_a_check_go_by_the_engines_own_names():
    options = get_context().resolved_server_args_dict()

    assert {*coverage.SWITCHES, *flags._VALUES} - set(options) == {
        "config",
        "enable_pdmux",
    }  # 0.5 has it


def test_the_recorded_signatures_are_those_of_this_release():
    recorded = compatibility.recorded()

    assert compatibility.nearest()[1] == []
    if sglang.__version__ in recorded:
        assert compatibility.installed(sglang.__version__) == recorded[sglang.__version__]


@pytest.mark.parametrize(
    ("version", "is_changed", "status", "says"),
    [
        (None, False, 0, "is a known release"),
        ("1.1.0.dev7", False, 3, "KVWATCH_ASSUME_VERSION="),
        ("1.1.0.dev7", True, 1, "Scheduler.on_idle(self) is now (self, reason)"),
    ],
)
def test_one_command_says_whether_an_installed_sglang_is_compatible(
    monkeypatch, capsys, version, is_changed, status, says
):
    monkeypatch.setattr(sys, "argv", ["kvwatch-compat"])
    monkeypatch.setattr(sglang, "__version__", version or sglang.__version__)
    if is_changed:
        target = "sglang.srt.managers.scheduler.Scheduler.on_idle"
        monkeypatch.setattr(target, lambda self, reason: None)

    with pytest.raises(SystemExit) as stop:
        compatibility.main()

    assert stop.value.code == status and says in capsys.readouterr().out


@newest
@pytest.mark.parametrize("rank", range(4))
def test_parts_deal_tokens_out_as_the_engines_own_plan_for_dcp_does(rank):
    """Decode's context parallelism needs GPU kernels, so no lab runs it."""
    from sglang.srt.disaggregation.common.utils import build_dcp_token_transfer_plan

    prefill, decode = Memory((64, 32), seed=1), Memory((64, 32), seed=2)
    source, offered = np.array([9, 3, 20, 7, 1, 30, 11]), np.array([5, 2])
    sizes = {"physical_page_size": PAGE_SIZE, "dcp_size": 4, "num_kv_tokens": 27}
    plan = build_dcp_token_transfer_plan(source, offered, dcp_rank=rank, **sizes)
    by_token = [[b.view(len(b) * PAGE_SIZE, -1) for b in side.kv] for side in (prefill, decode)]
    copy_pages(
        by_token[0], plan.target_src_token_indices, by_token[1], plan.target_dst_token_indices
    )
    sender, receiver = (
        transports.handoff_buffers(side.kv_args, torch.device("cpu"), InlineStream(), heads=1)
        for side in (prefill, decode)
    )
    share = parts.Share(heads=(0, 0, 1), every=4, offset=rank)
    stamp = Stamp(prompt=PromptId(7, 27), start=0, tokens=27, pages=7, full=True)

    whole = parts.Whole([parts.hash_part(sender, share, stamp, {0: source}, None)])
    layout, spans = whole.kv_spans(receiver, stamp, offered)

    received = checksum.finish(layout, receiver.checksum(spans, stamp.prompt, full=True).wait())
    assert whole.complete(stamp, 4 * PAGE_SIZE).kv == received
