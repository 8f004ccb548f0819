"""Calls the hooks of prefill and decode in the order that SGLang does, one step at a time.

It exists for what a CPU engine cannot show: a device, a row or bytes that are late.
"""

import itertools
from types import SimpleNamespace
from unittest import mock

import torch

from kvwatch.core import records
from kvwatch.core.control import Mode
from kvwatch.core.folder import Folder
from kvwatch.core.stamp import Unhashed
from kvwatch.detectors.handoff.receiver import HandoffReceiver
from kvwatch.detectors.handoff.sender import HandoffSender
from kvwatch.engine_hooks.runtime.reporter import Reporter
from kvwatch.engine_hooks.sglang import requests
from kvwatch.engine_hooks.sglang.decode_hooks import DecodeHooks
from kvwatch.engine_hooks.sglang.fake_transfers import FakeTransfers
from kvwatch.engine_hooks.sglang.prefill_hooks import PrefillHooks
from kvwatch.engine_hooks.sglang.request_hooks import PromptHooks
from kvwatch.engine_hooks.sglang.transports import SUCCESS, TRANSFERRING
from tests.unit.hooks.devices import PAGE_SIZE, LateStream, Memory, copy_pages
from tests.unit.samples import Clock, facts

ROW = 2
FIRST_TOKEN = 42
INPUT_LIMIT = 100
SESSION = "decode-session"


class Thing(SimpleNamespace):
    """Can be referred to weakly, as the engine's objects can."""


class Manager(Thing):
    """The hooks read its methods' parameters by Mooncake's names."""

    def send_kvcache(self, mooncake_session_id, prefill_kv_indices, dst_kv_indices): ...

    def send_aux(self, req, prefill_aux_index): ...


def fakes_by_host():
    return mock.patch.object(requests, "is_fake_transfer", lambda req: req.bootstrap_host == "fake")


def metadata_buffers():
    """They hold what earlier requests have left."""
    return SimpleNamespace(
        bootstrap_room=torch.zeros((4, 8), dtype=torch.uint64),
        output_ids=torch.full((4, 16), 77, dtype=torch.int32),
        output_top_logprobs_idx=torch.full((4, 16), 78, dtype=torch.int32),
    )


def spooled(reporter, folder):
    reporter.flush()
    return [records.decode(path.read_bytes()) for path in sorted(folder.spool.iterdir())]


class Nodes:
    def __init__(
        self,
        *,
        state=None,
        hashing=True,
        may_block=True,
        prefill_bytes=(64, 64, 48),
        decode_bytes=(64, 64, 48),
        auto_truncate=False,
        is_provisional=False,
    ):
        self.clock, self.stream = Clock(), LateStream()
        self.folder = Folder.from_environment()
        self.reporter = Reporter(self.folder, Mode.ENFORCE, self.clock)
        self.reporter.facts = facts()
        self.prefill = Memory(prefill_bytes, state=state, stream=LateStream(), seed=1)
        self.decode = Memory(decode_bytes, state=state, stream=self.stream, seed=2)
        self.prefill_metadata, self.metadata = metadata_buffers(), metadata_buffers()
        self.prefill_rows = self.prefill_metadata.bootstrap_room
        self.prompts = {"prefill": PromptHooks(), "decode": PromptHooks()}
        sender = HandoffSender(
            page_size=PAGE_SIZE,
            input_limit=INPUT_LIMIT,
            auto_truncate=auto_truncate,
            buffers=self.prefill.buffers if hashing else Unhashed.CHECKSUM_OFF,
            full=False,
            ledger=None,
            sink=self.reporter,
            is_provisional=is_provisional,
        )
        self.sender = PrefillHooks(sender, self.prefill_metadata, follows_worker=True)
        self.fakes = FakeTransfers(self.decode.buffers, self.metadata, lambda: None)
        receiver = HandoffReceiver(
            page_size=PAGE_SIZE,
            buffers=self.decode.buffers,
            may_block=may_block,
            ledger=None,
            sink=self.reporter,
            clock=self.clock,
        )
        self.receiver = DecodeHooks(receiver, self.fakes, self.reporter, lambda: None)
        self.rooms = itertools.count(1)

    def vote(self, polls, decode_reqs):
        with fakes_by_host():
            self.receiver.after_gate(None, polls, decode_reqs, self.metadata)
        return polls

    def findings(self):
        return spooled(self.reporter, self.folder)

    def handoffs(self):
        return self.reporter.counters().handoffs

    def outcomes(self, check):
        return self.reporter.counters().checks.get(check, {})


class Transfer:
    """Decode has reserved and offered its pages, and prefill has not sent yet."""

    def __init__(self, nodes, tokens=18, *, cached=0, room=None, host="prefill-1", on_prefill=None):
        """`on_prefill` is the prompt that prefill's scheduler gets, if it is not decode's."""
        self.nodes = nodes
        self.room = room or next(nodes.rooms)
        count = -(-(tokens - cached) // PAGE_SIZE)
        self.source, self.target = list(range(1, count + 1)), list(range(63, 63 - count, -1))
        self.errors = []

        prompt = list(range(500, 500 + tokens))

        def arrive(role, token_ids):
            req = Thing(
                rid=f"request-{self.room}",
                origin_input_ids=token_ids,
                output_ids=[FIRST_TOKEN] if role == "prefill" else [],
                metadata_buffer_index=0,
                to_finish=None,
                finished_reason=None,
                bootstrap_room=self.room,
                bootstrap_host=host,
                bootstrap_port=8998,
                disagg_decode_prefix_len=cached,
                kv=Thing(kv_committed_len=tokens),
                sampling_params=Thing(max_new_tokens=8),
            )
            nodes.prompts[role].after_arrive(None, req)
            return req

        self.prefill_req = arrive("prefill", on_prefill or prompt)
        self.source = self.source[: -(-(len(on_prefill or prompt) - cached) // PAGE_SIZE)]
        manager = Thing(record_failure=lambda _room, text: self.errors.append(text))
        self.decode_req = Thing(
            req=arrive("decode", prompt),
            kv_receiver=Thing(kv_mgr=manager, bootstrap_room=self.room),
            metadata_buffer_index=ROW,
            is_rebootstrap=False,
        )
        nodes.metadata.bootstrap_room[ROW] = 0
        self.reserve(cached)
        if host != "fake":
            nodes.receiver.before_offer(self.decode_req.kv_receiver, self.target, ROW, [[7]])

    def reserve(self, cached):
        with fakes_by_host():
            self.nodes.receiver.after_reserve(None, None, self.decode_req.req, None, cached)

    def reject_on_prefill(self):
        self.nodes.prompts["prefill"].before_reject(self.prefill_req)
        self.prefill_req.origin_input_ids = [0]
        self.source = self.source[:1]

    def send(
        self, *, chunk_pages=2, trimmed=0, decode_tp=1, abort_before=None, while_queued=id, **traits
    ):
        """Prefill's side. The worker drops the last `trimmed` pages of each chunk.

        An abort clears the room before the last chunk's "pages", or before its "row".
        """
        sender, req = self.nodes.sender, self.prefill_req
        peer = Thing(
            room=self.room, mooncake_session_id=SESSION, dst_aux_index=ROW, required_dst_info_num=1
        )
        registration = Thing(dst_attn_tp_size=decode_tp, requires_dcp_relayout=False)
        manager = Manager(
            request_status={self.room: TRANSFERRING},
            transfer_infos={self.room: {SESSION: peer}},
            decode_kv_args_table={SESSION: registration},
            is_mla_backend=False,
            is_hybrid_mla_backend=False,
            attn_tp_size=1,
            pp_size=1,
            attn_cp_size=1,
            kv_args=Thing(kv_data_ptrs=self.nodes.prefill.kv),
        )
        vars(manager).update(traits)
        req.disagg_kv_sender = Thing(aux_index=0, bootstrap_room=self.room, kv_mgr=manager)
        sender.after_create_sender(None, None, req)
        sender.before_fill_row(None, req)
        self.nodes.prefill_rows[0, 0] = self.room
        self.nodes.prefill_metadata.output_ids[0, 0] = FIRST_TOKEN
        sender.after_fill_row(None, None, req)
        chunks = []
        for first in range(0, len(self.source) or 1, chunk_pages):
            end = req.disagg_kv_sender.curr_idx = min(first + chunk_pages, len(self.source))
            prepared = (None, None, end == len(self.source), False)
            sender.after_prepare_chunk(prepared, req.disagg_kv_sender)
            chunks.append(Thing(room=self.room, index_slice=slice(first, end), state_indices=[[5]]))
            chunks[-1].prefill_kv_indices = self.source[first:end]
            sender.after_queue_chunk(None, chunks[-1])
        while_queued(manager)
        for chunk in chunks:
            sender.after_take_chunk(chunk, None)
            source, target = self.source[chunk.index_slice], self.target[chunk.index_slice]
            if abort_before == "pages" and chunk is chunks[-1]:
                manager.transfer_infos.clear()
            if decode_tp == manager.attn_tp_size and self.nodes.prefill.kv:
                sender.before_send_pages(manager, SESSION, source, target[: len(target) - trimmed])
                sender.after_send_pages()
        if abort_before == "row":
            manager.transfer_infos.clear()
        sender.before_send_row(manager, peer, 0)
        return self

    def land_bytes(self):
        prefill, decode = self.nodes.prefill, self.nodes.decode
        copy_pages(prefill.kv, self.source, decode.kv, self.target[: len(self.source)])
        copy_pages(prefill.state, [5], decode.state, [7])
        return self

    def land_row(self, columns=8):
        for name in ("output_ids", "output_top_logprobs_idx"):
            getattr(self.nodes.metadata, name)[ROW] = getattr(self.nodes.prefill_metadata, name)[0]
        self.nodes.metadata.bootstrap_room[ROW, :columns] = self.nodes.prefill_rows[0, :columns]
        return self

    def deliver(self, **sending):
        return self.send(**sending).land_bytes().land_row()

    def vote(self):
        return self.nodes.vote([SUCCESS], [self.decode_req])[0]

    def final_vote(self):
        for _ in range(100):
            if (vote := self.vote()) != TRANSFERRING:
                return vote
            self.nodes.stream.finish()
            self.nodes.clock.now += 0.1
        raise AssertionError("the gate never made up its mind")
