"""Calls the sender and the gate in the order that SGLang does, one step at a time.

It exists for what a CPU engine cannot show: a device, a row or bytes that are late.
"""

import itertools
from types import SimpleNamespace

import torch

from kvwatch.core import records
from kvwatch.core.folder import Folder
from kvwatch.core.modes import Mode
from kvwatch.core.stamp import Unhashed
from kvwatch.engine_hooks.arrivals import Arrivals
from kvwatch.engine_hooks.fake_transfers import FakeTransfers
from kvwatch.engine_hooks.gate import VOTE_SUCCESS, VOTE_TRANSFERRING, Gate, GateSetup
from kvwatch.engine_hooks.reporter import Reporter
from kvwatch.engine_hooks.sender import Sender, SenderSetup
from tests.unit.hooks.devices import PAGE_SIZE, LateStream, Memory, copy_pages
from tests.unit.samples import Clock, facts

ROW = 2
INPUT_LIMIT = 100
SESSION = "decode-session"


class Thing(SimpleNamespace):
    """Can be referred to weakly, as the engine's objects can."""


def spooled(reporter, folder):
    reporter.flush()
    return [records.decode(path.read_bytes()) for path in sorted(folder.spool.iterdir())]


class Nodes:
    def __init__(
        self,
        *,
        state=None,
        hashing=True,
        may_vote=True,
        prefill_bytes=(64, 64, 48),
        decode_bytes=(64, 64, 48),
        auto_truncate=False,
    ):
        self.clock, self.stream = Clock(), LateStream()
        self.folder = Folder.from_environment()
        self.reporter = Reporter(self.folder, Mode.ENFORCE, self.clock)
        self.reporter.facts = facts()
        self.prefill = Memory(prefill_bytes, state=state, stream=LateStream(), seed=1)
        self.decode = Memory(decode_bytes, state=state, stream=self.stream, seed=2)
        self.prefill_rows = torch.zeros((4, 8), dtype=torch.uint64)
        self.metadata = SimpleNamespace(
            bootstrap_room=torch.zeros((4, 8), dtype=torch.uint64),
            output_ids=torch.full((4, 16), 77),
        )
        self.arrivals = {"prefill": Arrivals(), "decode": Arrivals()}
        sending = SenderSetup(
            rows=self.prefill_rows,
            page_size=PAGE_SIZE,
            input_limit=INPUT_LIMIT,
            auto_truncate=auto_truncate,
            follows_worker=True,
            pool=self.prefill.pool if hashing else None,
            unhashed=None if hashing else Unhashed.CHECKSUM_OFF,
            full=False,
        )
        self.sender = Sender(sending, self.reporter)
        self.fakes = FakeTransfers(self.decode.pool, self.metadata, lambda: None)
        receiving = GateSetup(
            page_size=PAGE_SIZE,
            pool=self.decode.pool,
            may_vote=may_vote,
            is_fake=lambda req: req.bootstrap_host == "fake",
        )
        self.gate = Gate(receiving, self.fakes, self.reporter, self.clock)
        self.rooms = itertools.count(1)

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
                bootstrap_room=self.room,
                bootstrap_host=host,
                bootstrap_port=8998,
                disagg_decode_prefix_len=cached,
                kv=Thing(kv_committed_len=tokens),
                sampling_params=Thing(max_new_tokens=8),
            )
            nodes.arrivals[role].created(req)
            return req

        self.prefill_req = arrive("prefill", on_prefill or prompt)
        self.source = self.source[: -(-(len(on_prefill or prompt) - cached) // PAGE_SIZE)]
        manager = Thing(record_failure=lambda _room, text: self.errors.append(text))
        self.decode_req = Thing(
            req=arrive("decode", prompt),
            kv_receiver=Thing(kv_mgr=manager),
            metadata_buffer_index=ROW,
            is_rebootstrap=False,
        )
        nodes.metadata.bootstrap_room[ROW] = 0
        nodes.gate.reserved(self.decode_req.req, cached)
        nodes.gate.offered(self.decode_req.kv_receiver, self.target, [[7]])

    def reject_on_prefill(self):
        self.nodes.arrivals["prefill"].rejecting(self.prefill_req)
        self.prefill_req.origin_input_ids = [0]
        self.source = self.source[:1]

    def send(self, *, chunk_pages=2, trimmed=0, decode_tp=1, abort_before=None, **traits):
        """Prefill's side. The worker drops the last `trimmed` pages of each chunk.

        An abort clears the room before the last chunk's "pages", or before its "row".
        """
        sender, req = self.nodes.sender, self.prefill_req
        peer = Thing(
            room=self.room, mooncake_session_id=SESSION, dst_aux_index=ROW, required_dst_info_num=1
        )
        registration = Thing(dst_attn_tp_size=decode_tp, requires_dcp_relayout=False)
        manager = Thing(
            transfer_infos={self.room: {SESSION: peer}},
            decode_kv_args_table={SESSION: registration},
            is_mla_backend=False,
            is_hybrid_mla_backend=False,
            attn_tp_size=1,
            kv_args=Thing(kv_data_ptrs=self.nodes.prefill.kv),
        )
        vars(manager).update(traits)
        req.disagg_kv_sender = Thing(aux_index=0, bootstrap_room=self.room)
        sender.sender_created(req)
        self.nodes.prefill_rows[0, 0] = self.room
        chunks = []
        for first in range(0, len(self.source) or 1, chunk_pages):
            end = req.disagg_kv_sender.curr_idx = min(first + chunk_pages, len(self.source))
            sender.chunk_prepared(req.disagg_kv_sender, end == len(self.source))
            chunks.append(Thing(room=self.room, index_slice=slice(first, end), state_indices=[[5]]))
            sender.chunk_created(chunks[-1])
        for chunk in chunks:
            sender.chunk_taken(chunk)
            source, target = self.source[chunk.index_slice], self.target[chunk.index_slice]
            if abort_before == "pages" and chunk is chunks[-1]:
                manager.transfer_infos.clear()
            if decode_tp == manager.attn_tp_size and self.nodes.prefill.kv:
                sender.pages_sending(manager, SESSION, source, target[: len(target) - trimmed])
                sender.pages_sent()
        if abort_before == "row":
            manager.transfer_infos.clear()
        sender.row_sending(manager, SESSION, 0, ROW)
        return self

    def land_bytes(self):
        prefill, decode = self.nodes.prefill, self.nodes.decode
        copy_pages(prefill.kv, self.source, decode.kv, self.target[: len(self.source)])
        copy_pages(prefill.state, [5], decode.state, [7])
        return self

    def land_row(self, columns=8):
        self.nodes.metadata.bootstrap_room[ROW, :columns] = self.nodes.prefill_rows[0, :columns]
        return self

    def deliver(self, **sending):
        return self.send(**sending).land_bytes().land_row()

    def vote(self):
        polls = [VOTE_SUCCESS]
        self.nodes.gate.vote(polls, [self.decode_req], self.nodes.metadata)
        return polls[0]

    def final_vote(self):
        for _ in range(100):
            if (vote := self.vote()) != VOTE_TRANSFERRING:
                return vote
            self.nodes.stream.finish()
            self.nodes.clock.now += 0.1
        raise AssertionError("the gate never made up its mind")
