"""Stand-ins for the engine's objects."""

import itertools
from dataclasses import dataclass
from types import SimpleNamespace

import torch


@dataclass
class Row:
    req_pool_idx: int | None = None
    kv_committed_len: int = 0
    # How far a speculative step has allocated, and how far the forward passes have come.
    reserved: int = 0
    computed: int = 0

    @property
    def kv_allocated_len(self):
        return max(self.kv_committed_len, self.reserved)


class Request:
    beam_group = session = multimodal_inputs = lora_id = extra_key = to_finish = None
    finished_reason = finished_len = None
    is_retracted = False
    bootstrap_room = 0
    send_token_offset = 0

    def __init__(self, rid, prompt, answer=(), salt=None):
        self.rid = rid
        self.origin_input_ids = prompt
        self.output_ids = []
        self.cache_salt = salt
        self.kv = Row()
        # What it is going to say, and the cache's nodes that it has locked.
        self.answer = list(answer)
        self.nodes = []
        self.pages_read = set()

    def finished(self):
        return self.finished_reason is not None


class Mode:
    def __init__(self, name):
        self._name = name

    def is_decode(self):
        return self._name == "decode"

    def is_extend(self):
        return self._name == "extend"

    def is_target_verify(self):
        return self._name == "verify"


class Sampler:
    def forward(self, token_ids):
        return token_ids


class Model:
    def forward(self, _token_ids, _positions, _batch):
        pass


class DecodeCudaGraphRunner:
    """Copies a batch into buffers of its own, for eight requests."""

    bs = 8

    def __init__(self):
        self.backend = type("Backend", (), {"replay": lambda *_: None})()
        self.spoil = id

    def execute(self, batch):
        self.captured_req_width = len(batch.input_ids) // len(batch.seq_lens)
        padding = (0, self.bs * self.captured_req_width - len(batch.input_ids))
        names = ("input_ids", "positions", "out_cache_loc")
        own = {name: torch.nn.functional.pad(getattr(batch, name), padding) for name in names}
        self.buffers = SimpleNamespace(**own)
        self.spoil(self.buffers)
        self.backend.replay(None, batch)


class Runner:
    prefill_cuda_graph_runner = None

    def __init__(self, graphs):
        self.model, self.sampler = Model(), Sampler()
        self.decode_cuda_graph_runner = DecodeCudaGraphRunner() if graphs else None

    def _prepare_eager_forward_batch(self, batch):
        pass

    def _forward_raw(self, batch):
        is_step = batch.forward_mode.is_decode() or batch.forward_mode.is_target_verify()
        if is_step and self.decode_cuda_graph_runner:
            self.decode_cuda_graph_runner.execute(batch)
        else:
            self._prepare_eager_forward_batch(batch)
            self.model.forward(batch.input_ids, batch.positions, batch)


class Worker:
    def __init__(self, graphs):
        self.model_runner = Runner(graphs)

    def forward_batch_generation(self, batch, compute):
        self.model_runner._forward_raw(batch)
        return compute()


class Pool:
    """One word for each slot, in each of two layers."""

    def __init__(self, pages, page_size, device="cpu"):
        self.layers = torch.zeros((2, (pages + 1) * page_size), dtype=torch.int64, device=device)
        self._page_bytes = 8 * page_size

    def get_contiguous_buf_infos(self):
        columns = [(layer.data_ptr(), layer.nbytes, self._page_bytes) for layer in self.layers]
        return list(zip(*columns, strict=True))


class Allocator:
    """As SGLang's paged one, for one request at a time where it extends."""

    def __init__(self, pages, page_size, pool, device="cpu"):
        self.size, self.page_size, self.device = pages * page_size, page_size, device
        self._pool = pool
        self.clear()

    def get_kvcache(self):
        return self._pool

    def available_size(self):
        return len(self.free_pages) * self.page_size

    def clear(self):
        self.free_pages = torch.arange(1, self.size // self.page_size + 1, device=self.device)
        self.release_pages, self.free_group = self.free_pages[:0], None

    def _take(self, count):
        pages, self.free_pages = self.free_pages[:count], self.free_pages[count:]
        return (
            pages[:, None] * self.page_size + torch.arange(self.page_size, device=self.device)
        ).flatten()

    def alloc(self, need_size):
        return self._take(need_size // self.page_size)

    def alloc_extend(self, _prefix, prefix_cpu, _length, length_cpu, last_loc, count):
        within = min(-int(prefix_cpu) % self.page_size, count)
        continued = last_loc + 1 + torch.arange(within, device=self.device)
        return torch.cat([continued, self._take(-(-(count - within) // self.page_size))])[:count]

    def alloc_decode(self, _lengths, lengths_cpu, last_loc):
        slots = last_loc.long() + 1
        for i in ((lengths_cpu - 1) % self.page_size == 0).nonzero().flatten().tolist():
            slots[i : i + 1] = self._take(1)[:1]
        return slots

    def free(self, slots):
        """`slots` begin on a page's first."""
        if self.free_group is None:
            self._release_page_ids(slots[:: self.page_size] // self.page_size)
        else:
            self.free_group.append(slots[:: self.page_size].clone())

    def free_group_begin(self):
        self.free_group = []

    def free_group_end(self):
        group, self.free_group = self.free_group, None
        if group:
            self._release_page_ids(torch.cat(group) // self.page_size)

    def _release_page_ids(self, *page_ids):
        self.free_pages = torch.cat([*page_ids, self.free_pages])


class PrefixCache:
    """A node is one page, found by its salt and all tokens up to its end."""

    def __init__(self, allocator, rows, *, disable):
        self.disable = disable
        self.nodes = {}
        # Gives a node's key. A test may replace it with a wrong one.
        self.key = lambda req, tokens: (req.cache_salt, tokens)
        self._allocator, self._rows, self._size = allocator, rows, allocator.page_size

    def _keys(self, req, up_to):
        tokens = (*req.origin_input_ids, *req.output_ids)[:up_to]
        ends = () if self.disable else range(self._size, len(tokens) + 1, self._size)
        return [self.key(req, tokens[:end]) for end in ends]

    def match(self, req, up_to):
        for key in itertools.takewhile(self.nodes.__contains__, self._keys(req, up_to)):
            self._lock(req, self.nodes[key])
        return [node.slots for node in req.nodes]

    def checkpoint(self, req, *, up_to):
        """Where it already has a page, the request's own is freed and its row rewritten."""
        for key in self._keys(req, up_to)[len(req.nodes) :]:
            first = len(req.nodes) * self._size
            own = self._rows[req.kv.req_pool_idx, first : first + self._size]
            if key in self.nodes:
                self._allocator.free(own.long())
                own.copy_(self.nodes[key].slots)
            self._lock(req, self.nodes.setdefault(key, SimpleNamespace(slots=own.long(), locks=0)))

    def unlock(self, req):
        while req.nodes:
            req.nodes.pop().locks -= 1

    def evict(self, _params):
        for key, node in list(self.nodes.items()):
            if not node.locks:
                self._allocator.free(self.nodes.pop(key).slots)

    def _lock(self, req, node):
        node.locks += 1
        req.nodes.append(node)
