"""The scheduler itself. Its forward pass writes a value that only one prompt can give, and checks
every slot that it reads, which makes it the reference for what the ledger should have found."""

import collections
import zlib
from types import SimpleNamespace

import torch

from kvwatch.core.control import Mode as RolloutMode
from kvwatch.core.folder import Folder
from kvwatch.core.reports import Check
from kvwatch.detectors.device import streams
from kvwatch.detectors.ledger.rank_vote import GroupVote
from kvwatch.engine_hooks.runtime.reporter import Reporter
from kvwatch.engine_hooks.runtime.settings import Settings
from kvwatch.engine_hooks.sglang import memory, plugin
from kvwatch.engine_hooks.sglang.checks import Checks
from kvwatch.support.coverage import Launch
from kvwatch.support.releases import NEWEST
from tests.rig.parts import Mode, PrefixCache, Worker
from tests.unit.samples import facts

_DECODE, _EXTEND, _VERIFY = Mode("decode"), Mode("extend"), Mode("verify")


def _nothing(*_arguments, **_named):
    return SimpleNamespace()


def _token(req, position):
    place = position - len(req.origin_input_ids)
    if place < 0:
        return int(req.origin_input_ids[position])
    return req.answer[place] if place < len(req.answer) else 0


class Recorder(Reporter):
    def __init__(self, mode):
        super().__init__(Folder.from_environment(), mode)
        self.facts, self.findings = facts(), []

    def start(self):
        pass

    def report(self, kind, detail, **fields):
        self.findings.append(SimpleNamespace(kind=kind.value, detail=detail, **fields))


class _Checks(Checks):
    """The ledger alone, among the `ranks` that it is given."""

    def _attach(self, check):
        if check in (Check.OWNERSHIP, Check.INPUTS):
            super()._attach(check)

    def _agreed(self, is_ready):
        return self.ranks


class Scheduler:
    random_seed = 1
    enable_hierarchical_cache = enable_decode_hicache = False
    pp_group = attn_cp_group = SimpleNamespace(world_size=1)

    def __init__(
        self,
        allocator,
        *,
        rows=(8, 64),
        sharing=True,
        overlap=False,
        drafts=0,
        mode=RolloutMode.ENFORCE,
        role="null",
        ranks=None,
        computes=True,
        inputs=True,
        graphs=False,
        **settings,
    ):
        """Unless it `computes`, it leaves the pool alone and never waits for the device."""
        self.token_to_kv_pool_allocator = self.allocator = allocator
        self.rows = torch.zeros(rows, dtype=torch.int32, device=allocator.device)
        self.req_to_token_pool = SimpleNamespace(req_to_token=self.rows)
        self.tree_cache = PrefixCache(allocator, self.rows, disable=not sharing)
        self.disaggregation_mode = SimpleNamespace(value=role)
        self.spec_algorithm = SimpleNamespace(is_none=lambda: not drafts)
        self.tp_worker = self.model_worker = Worker(graphs)
        # A test may change what a pass is given, or its result.
        self.spoil_inputs = self.spoil_result = _nothing
        self.device_module = torch.cuda
        self.forward_stream = torch.cuda.Stream() if self.rows.is_cuda else None
        self.running, self.in_flight = [], collections.deque()
        # The requests that were sent a token computed from something that was not theirs.
        self.served_wrongly = set()
        self._overlap, self._computes, self._drafts = overlap, computes, drafts
        # The slots that a speculative step keeps ahead: for its own drafts and the next step's.
        self._ahead = 2 * (1 + drafts) if drafts else 0
        self._free_rows = list(range(rows[0]))

        self.reporter = Recorder(mode)
        self.findings = self.reporter.findings
        settings = Settings(Folder.from_environment(), **settings)
        self.rank = plugin.build(settings, self.reporter)
        launch = Launch(role="unified" if role == "null" else role, release=NEWEST, options={})
        self.checks = _Checks(self, launch, settings, self.reporter, self.rank.dispatcher)
        assert all(self.reporter.hooks.values())
        if not inputs:
            self.checks.states[Check.INPUTS] = "unsupported_model"
        self.checks.ranks = ranks or GroupVote()
        self.checks.open_ledger()
        self.ledger, self.kv = self.checks.ledger, self.checks.ledger.pools[memory.KV]
        self.hook = self.rank.dispatcher.wrapper
        names = ("arrive", "launch", "result", "stream", "release", "idle", "reserve", "restore")
        self.hooks = {name: self.hook(name) for name in names}

    def has_room(self, tokens):
        needed = tokens + (len(self.running) + 2) * self.allocator.page_size
        needed += (len(self.running) + bool(tokens)) * self._ahead
        if self.allocator.available_size() < needed:
            self.tree_cache.evict(None)
        return self.allocator.available_size() >= needed

    def admit(self, req, chunk=1 << 30):
        """Prefill a new or a retracted request."""
        total, done = len(req.origin_input_ids) + len(req.output_ids), self._give_row(req)
        while done < total:
            end = min(total, done + chunk)
            self._allocate(req, done, end)
            batch = SimpleNamespace(forward_mode=_EXTEND, reqs=[req], last_chunk=end == total)
            batch.prefix_lens, batch.extend_lens, batch.decoding_reqs = [done], [end - done], None
            if batch.last_chunk:
                self.running.append(req)
            self._run(batch, [range(done, end)])
            if not batch.last_chunk:
                self.tree_cache.checkpoint(req, up_to=end)
            done = end

    def receive(self, req, *, lands=True):
        """As decode takes a request, whose KV and first token come from elsewhere."""
        prefix = self.reserve(req)
        if lands:
            self._forward(req, range(prefix, len(req.origin_input_ids)))
            self.hooks["restore"](_nothing, req)
        self.join(req)

    def reserve(self, req):
        """Returns how many of its tokens were cached."""
        prefix = self._give_row(req)
        self._allocate(req, prefix, len(req.origin_input_ids))
        self.hooks["reserve"](_nothing, None, req, None, prefix)
        return prefix

    def join(self, req):
        req.output_ids.append(req.answer[0])
        req.kv.computed = len(req.origin_input_ids)
        self.tree_cache.checkpoint(req, up_to=len(req.origin_input_ids))
        self.running.append(req)

    def step(self):
        if not self.running:
            return self.drain()
        reqs = list(self.running)
        if self._drafts:
            return self._speculate(reqs)
        rows = torch.tensor([req.kv.req_pool_idx for req in reqs])
        before = torch.tensor([req.kv.kv_committed_len for req in reqs])
        lengths = before + 1
        rows, before = (self._upload(column) for column in (rows, before))
        if self.allocator.page_size == 1:
            slots = self.allocator.alloc(len(reqs))
        else:
            slots = self.allocator.alloc_decode(before + 1, lengths, self.rows[rows, before - 1])
        self.rows[rows, before] = slots.int()
        for req in reqs:
            req.kv.kv_committed_len += 1
        batch = SimpleNamespace(
            forward_mode=_DECODE, reqs=reqs, seq_lens_cpu=lengths, last_chunk=True
        )
        return self._run(batch, [range(length - 1, length) for length in lengths.tolist()])

    def _speculate(self, reqs):
        """The scheduler learns only from the result how many drafts were accepted."""
        size = self.allocator.page_size
        for req in reqs:
            committed = req.kv.kv_committed_len
            if (end := -(-(committed + self._ahead) // size) * size) > req.kv.kv_allocated_len:
                self._allocate(req, req.kv.kv_allocated_len, end)
                req.kv.kv_committed_len, req.kv.reserved = committed, end
        firsts = [req.kv.computed for req in reqs]
        accepted = [range(n, n + 1 + n * n // 2 % (1 + self._drafts)) for n in firsts]
        self._run(SimpleNamespace(forward_mode=_DECODE, reqs=reqs, last_chunk=True), accepted)

    def drain(self):
        while self.in_flight:
            self.hooks["result"](Scheduler._take_result, self, *self.in_flight.popleft())
        self.hooks["idle"](_nothing, self)

    def retract(self, req):
        self.drain()
        if req in self.running:
            self.release(req, insert=False)
            req.is_retracted = True

    def release(self, req, *, insert):
        self.hooks["release"](self._release, req, insert)

    def _upload(self, tensor):
        return self.kv.tracker.bridge.upload(tensor.numpy())

    def _give_row(self, req):
        identity = {name: getattr(req, name) for name in ("cache_salt", "extra_key", "lora_id")}
        self.hooks["arrive"](_nothing, req, **identity)
        req.is_retracted, req.kv.req_pool_idx = False, self._free_rows.pop()
        total = len(req.origin_input_ids) + len(req.output_ids)
        cached = [] if self.tree_cache.disable else self.tree_cache.match(req, total - 1)
        prefix = len(cached) * self.allocator.page_size
        if cached:
            self.rows[req.kv.req_pool_idx, :prefix] = torch.cat(cached)
        return prefix

    def _allocate(self, req, first, end):
        row = self.rows[req.kv.req_pool_idx]
        if self.allocator.page_size == 1:
            row[first:end] = self.allocator.alloc(end - first)
        else:
            prefix, length = torch.tensor([first]), torch.tensor([end])
            last = row[first - 1 : first].long() if first else self._upload(torch.tensor([-1]))
            row[first:end] = self.allocator.alloc_extend(
                prefix, prefix, length, length, last, end - first
            )
        req.kv.kv_committed_len = end

    def _run(self, batch, spans):
        """Each request's span has the positions that the pass writes for good."""
        drafts = self._drafts * batch.forward_mode.is_decode()

        pairs = list(zip(batch.reqs, spans, strict=True))

        def compute():
            wrong = [self._forward(req, span, drafts) for req, span in pairs]
            result = SimpleNamespace(wrong=wrong, accepted=dict(pairs) if drafts else {})
            if not drafts:
                drawn = self._upload(torch.tensor([_token(req, span.stop) for req, span in pairs]))
                result.next_token_ids = self.tp_worker.model_runner.sampler.forward(drawn)
            self.spoil_result(result)
            if self.forward_stream and not drafts:
                result.next_token_ids, copy = self.kv.tracker.bridge.download(result.next_token_ids)
                result.copy_done = SimpleNamespace(synchronize=copy.result)
            return result

        def forward(*_arguments):
            with streams.following(self.forward_stream):
                given = self._inputs(batch, pairs, drafts)
                self.spoil_inputs(given)
                return self.model_worker.forward_batch_generation(given, compute)

        self.in_flight.append((batch, self.hooks["launch"](forward, self, batch)))
        while len(self.in_flight) > self._overlap:
            self.hooks["result"](Scheduler._take_result, self, *self.in_flight.popleft())

    def _inputs(self, batch, pairs, drafts):
        spans = [(req, range(s.start, s.start + 1 + drafts) if drafts else s) for req, s in pairs]
        tokens = [(req.kv.req_pool_idx, at, _token(req, at)) for req, span in spans for at in span]
        requests = [(req.kv.req_pool_idx, s.start if drafts else s.stop) for req, s in spans]
        rows, positions, token_ids = self._upload(torch.tensor(tokens).T.contiguous())
        own_rows, lengths = self._upload(torch.tensor(requests).T.contiguous())
        return SimpleNamespace(
            forward_mode=_VERIFY if drafts else batch.forward_mode,
            spec_info=SimpleNamespace(draft_token_num=1 + drafts),
            req_pool_indices=own_rows,
            seq_lens=lengths,
            input_ids=token_ids,
            positions=positions,
            out_cache_loc=self.rows[rows, positions].long(),
        )

    def _forward(self, req, span, drafts=0):
        """Returns whether it read anything but the request's own KV."""
        first, end = span.start, span.stop
        req.kv.computed = end
        if not self._computes:
            return False
        tokens = [*req.origin_input_ids, *req.answer]
        own = [1 + zlib.crc32(repr((req.cache_salt, tokens[: n + 1])).encode()) for n in range(end)]
        own = torch.tensor(own, device=self.rows.device)
        slots, layers = (
            self.rows[req.kv.req_pool_idx, :end].long(),
            self.allocator.get_kvcache().layers,
        )
        layers[:, slots[first:]] = own[first:]
        row = self.rows[req.kv.req_pool_idx].long()
        layers[:, row[end : first + 1 + drafts]] = -1  # rejected drafts
        held = row[: max(end, req.kv.kv_allocated_len)]
        req.pages_read.update((held // self.allocator.page_size).tolist())
        return bool((layers[:, slots] != own).any())

    def _take_result(self, batch, result):
        self.allocator.free_group_begin()
        live = [(r, w) for r, w in zip(batch.reqs, result.wrong, strict=True) if r in self.running]
        for req, _ in live if batch.last_chunk else ():
            accepted = len(result.accepted.get(req, ()))
            req.kv.kv_committed_len += accepted
            req.output_ids += req.answer[len(req.output_ids) :][: accepted or 1]
            ended = "length" if len(req.output_ids) >= len(req.answer) - 1 else None
            req.finished_reason = req.to_finish or ended
            if req.finished():
                self.release(req, insert=True)
            elif batch.forward_mode.is_extend():
                self.tree_cache.checkpoint(req, up_to=batch.prefix_lens[0] + batch.extend_lens[0])
        self.hooks["stream"](_nothing, self, batch.reqs)
        for req, wrong in live if batch.last_chunk else ():
            sent, req.send_token_offset = (
                req.send_token_offset,
                len(req.output_ids[: req.finished_len]),
            )
            if wrong and req.send_token_offset > sent:
                self.served_wrongly.add(req.rid)
        self.allocator.free_group_end()

    def _release(self, req, insert):
        if req in self.running:
            self.running.remove(req)
        if insert and not self.tree_cache.disable:
            self.tree_cache.checkpoint(req, up_to=req.kv.kv_committed_len)
        end, req.kv.reserved = req.kv.kv_allocated_len, 0
        own = self.rows[req.kv.req_pool_idx, len(req.nodes) * self.allocator.page_size : end]
        if len(own):
            self.allocator.free(own.long())
        self.tree_cache.unlock(req)
        self._free_rows.append(req.kv.req_pool_idx)
        req.kv.req_pool_idx = None
