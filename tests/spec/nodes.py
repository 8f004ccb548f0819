"""A prefill node and a decode node with the real hooks and real bytes, moved one step at a time."""

from types import SimpleNamespace

import torch

from kvwatch.core.control import Mode
from kvwatch.core.folder import Folder
from kvwatch.core.reports import Setup
from kvwatch.core.stamp import Unhashed
from kvwatch.detectors.device.streams import InlineStream
from kvwatch.detectors.handoff.receiver import HandoffReceiver
from kvwatch.detectors.handoff.sender import HandoffSender
from kvwatch.engine_hooks.runtime.settings import Settings
from kvwatch.engine_hooks.sglang import plugin
from kvwatch.engine_hooks.sglang.decode_hooks import DecodeHooks
from kvwatch.engine_hooks.sglang.fake_transfers import FakeTransfers
from kvwatch.engine_hooks.sglang.prefill_hooks import PrefillHooks
from kvwatch.engine_hooks.sglang.request_hooks import PromptHooks
from kvwatch.engine_hooks.sglang.transports import TRANSFERRING, handoff_buffers
from tests.rig import parts
from tests.rig.scheduler import Recorder, Scheduler

# So large that no trace fills a tail.
PAGE_SIZE = 256
PROMPT_TOKENS = PAGE_SIZE + 8
SWEEP_PAGES = 3
# A word's millions say which customer it belongs to. This one had the whole pool before.
_EARLIER, _MILLION = 9, 1_000_000
_STRANGER = 8
_SESSION = "decode"


def _nothing(*_arguments, **_named):
    return None


def request(customer, tokens):
    req = parts.Request(f"customer{customer}", [customer] * tokens, [1] * PAGE_SIZE)
    req.bootstrap_room, req.bootstrap_host, req.bootstrap_port = customer, f"prefill{customer}", 1
    req.disagg_decode_prefix_len = 0
    return req


def _metadata(rows):
    return SimpleNamespace(
        bootstrap_room=torch.zeros((rows, 8), dtype=torch.int64),
        output_ids=torch.zeros((rows, 16), dtype=torch.int32),
    )


def _hashed(memory):
    pointers, sizes, pages = memory.get_contiguous_buf_infos()
    kv_args = SimpleNamespace(
        page_size=PAGE_SIZE,
        kv_data_ptrs=pointers,
        kv_data_lens=sizes,
        kv_item_lens=pages,
        state_data_ptrs=[],
        state_data_lens=[],
        state_item_lens=[],
    )
    return handoff_buffers(kv_args, memory.layers.device, InlineStream())


def _filled(memory, customer):
    """Returns it by layer and page."""
    memory.layers[:] = customer * _MILLION + torch.arange(memory.layers.shape[1])
    return memory.layers.view(len(memory.layers), -1, PAGE_SIZE)


class Prefill:
    """It has one request, and is its own transport manager, with Mooncake's names."""

    is_mla_backend = is_hybrid_mla_backend = False
    attn_tp_size = attn_cp_size = pp_size = 1
    kv_args = SimpleNamespace(kv_data_ptrs=[1])

    def __init__(self, customer, tokens, *, hooked, checksum, tracks):
        """If it `tracks` its pages, it has a scheduler with a ledger."""
        self._memory, self.metadata = parts.Pool(2, PAGE_SIZE), _metadata(1)
        self.pages = _filled(self._memory, customer)[:, 1:]
        self._engine = self._loss = None
        if tracks:
            self._engine = Scheduler(
                parts.Allocator(2, PAGE_SIZE, self._memory),
                rows=(1, 2 * PAGE_SIZE),
                sharing=False,
                role="prefill",
                computes=False,
            )
            self.reporter, rank = self._engine.reporter, self._engine.rank
        else:
            self.reporter = Recorder(Mode.ENFORCE)
            rank = plugin.build(Settings(Folder.from_environment()), self.reporter)
        self._hooks = rank.dispatcher
        self._hooks.add(*[PromptHooks()] * hooked)
        self._hooked, self._checksum, self._input_limit = hooked, checksum, tokens + 1
        self._req = request(customer, tokens)
        if self._engine:
            self._engine.admit(self._req)
        else:
            self._hook("arrive", self._req)
            self._req.output_ids.append(self._req.answer[0])

    def send_kvcache(self, mooncake_session_id, prefill_kv_indices, dst_kv_indices):
        """The hooks read its parameters' names."""

    def send_aux(self, req, prefill_aux_index):
        """The hooks read its parameters' names."""

    def reject(self, *, too_long):
        self._input_limit -= too_long
        self._hook("reject", self._req)
        self._req.origin_input_ids = [0]

    @property
    def has_lost(self):
        return self._loss is not None

    def lose(self, *, is_released):
        """It happens while the chunk waits for the transport's worker."""
        self._loss = self._release if is_released else self._free_head

    def send(self, destination, row):
        req, room = self._req, self._req.bootstrap_room
        if self._hooked:
            self._hooks.add(PrefillHooks(self._sender(), self.metadata, follows_worker=True))
        peer = SimpleNamespace(
            mooncake_session_id=_SESSION, dst_aux_index=row, required_dst_info_num=1
        )
        self.transfer_infos = {room: {_SESSION: peer}}
        self.decode_kv_args_table = {_SESSION: SimpleNamespace(dst_attn_tp_size=1)}
        count = -(-len(req.origin_input_ids) // PAGE_SIZE)
        req.disagg_kv_sender = SimpleNamespace(aux_index=0, bootstrap_room=room, curr_idx=count)
        req.disagg_kv_sender.kv_mgr, self.request_status = self, {room: TRANSFERRING}
        chunk = SimpleNamespace(room=room, index_slice=slice(0, count), state_indices=None)
        chunk.prefill_kv_indices = [1, 2][:count]
        self._hook("create_sender", None, req)
        req.metadata_buffer_index = 0
        self._hooks.wrapper("fill_row")(self._fill_row, self.metadata, req)
        self._hook("prepare_chunk", req.disagg_kv_sender, result=(None, None, True, False))
        self._hook("queue_chunk", chunk)
        if self._loss:
            self._loss()
            self.pages[:, 0] = self.pages[:, 0] % _MILLION + _STRANGER * _MILLION
        self._hook("take_chunk", None, result=chunk)
        self._hook("send_pages", self, _SESSION, chunk.prefill_kv_indices, destination[:count])
        self._hook("send_row", self, peer, 0)

    def _fill_row(self, metadata, req):
        metadata.bootstrap_room[0, 0] = req.bootstrap_room
        metadata.output_ids[0, 0] = req.output_ids[0]

    def _release(self):
        if self._engine:
            self._engine.release(self._req, insert=False)
        else:
            self._hook("release", self._req, False)

    def _free_head(self):
        if self._engine:
            self._engine.allocator.free(self._engine.rows[0, :PAGE_SIZE].long())

    def _sender(self):
        return HandoffSender(
            page_size=PAGE_SIZE,
            input_limit=self._input_limit,
            auto_truncate=False,
            buffers=Unhashed.CHECKSUM_OFF if self._checksum == "off" else _hashed(self._memory),
            full=self._checksum == "full",
            ledger=self._engine and self._engine.kv,
            sink=self.reporter,
        )

    def _hook(self, name, *arguments, result=None):
        self._hooks.wrapper(name)(lambda *_: result, *arguments)


class Decode(Scheduler):
    """Its `step` stops once the pass has stored its KV, so that writes can land before it reads."""

    def __init__(self, pages, clock, *, mode, checksum, deferred_release, watches):
        """With no `mode`, no hook does anything."""
        memory = parts.Pool(pages, PAGE_SIZE)
        self.pages = _filled(memory, _EARLIER)
        super().__init__(
            parts.Allocator(pages, PAGE_SIZE, memory),
            rows=(3, 2 * PAGE_SIZE),
            sharing=False,
            mode=mode or Mode.OBSERVE,
            role="decode",
            computes=False,
            checksum=checksum,
            sweep_pages=SWEEP_PAGES,
        )
        self.metadata = _metadata(2)
        self.hooks |= {name: self.hook(name) for name in ("offer", "gate", "run_worker")}
        self.reporter.setup = Setup(deferred_release=deferred_release)
        # The model has no limit on how often a finding is repeated.
        self.reporter.is_due = lambda *_: True
        if not watches:
            self.kv.unacknowledged = None
        for part in filter(None, (self.ledger, self.kv, self.kv.seals, self.kv.unacknowledged)):
            part._clock = clock
        if mode is None:
            self.checks.close()
            return
        receiver = HandoffReceiver(
            page_size=PAGE_SIZE,
            buffers="checksum_off" if checksum == "off" else _hashed(memory),
            may_block=True,
            ledger=self.kv,
            sink=self.reporter,
            clock=clock,
        )
        fakes = FakeTransfers(None, self.metadata, _nothing)
        self.rank.dispatcher.add(
            PromptHooks(), DecodeHooks(receiver, fakes, self.reporter, self.checks.end_ledger)
        )

    def give_next(self, pages):
        free = self.allocator.free_pages.tolist()
        assert set(pages) <= set(free)
        self.allocator.free_pages = torch.tensor(pages + [p for p in free if p not in pages])

    def offer(self, receiver, pages, row):
        self.hooks["offer"](_nothing, receiver, pages, row)

    def vote(self, poll, decode_req):
        polls = [poll]
        self.hooks["gate"](_nothing, polls, [decode_req], self.metadata)
        return polls[0]

    def store(self, req, customer):
        """Writes the new token's KV."""
        self.allocator.get_kvcache().layers[:, self._slots(req)[-1]] = customer * _MILLION

    def reads_foreign_words(self, req, customer):
        words = self.allocator.get_kvcache().layers[:, self._slots(req)]
        return bool((words // _MILLION != customer).any())

    def finish_step(self):
        self.hooks["run_worker"](_nothing, self.model_worker)
        self.hooks["result"](Scheduler._take_result, self, *self.in_flight.popleft())

    def _slots(self, req):
        return self.rows[req.kv.req_pool_idx, : req.kv.kv_committed_len].long()

    def _run(self, batch, spans):
        def begin_pass(*_arguments):
            given = self._inputs(batch, list(zip(batch.reqs, spans, strict=True)), 0)
            self.model_worker.model_runner._forward_raw(given)
            return SimpleNamespace(wrong=[False] * len(batch.reqs), accepted={})

        self.in_flight.append((batch, self.hooks["launch"](begin_pass, self, batch)))
