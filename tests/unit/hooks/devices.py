"""Real tensors registered as an engine registers them, and a stream whose work completes late."""

import collections
from types import SimpleNamespace

import torch

from kvwatch.detectors.device.streams import InlineStream
from kvwatch.engine_hooks.sglang.transports import handoff_buffers

PAGES = 64
PAGE_SIZE = 4


def _columns(tensors):
    return (
        [tensor.data_ptr() for tensor in tensors],
        [tensor.nbytes for tensor in tensors],
        [tensor.shape[1] for tensor in tensors],
    )


class Memory:
    """One rank's buffers, as pages of random bytes."""

    def __init__(self, page_bytes=(64, 64, 48), state=None, stream=None, seed=0, device="cpu"):
        rng = torch.Generator().manual_seed(seed)

        def buffer(width):
            return torch.randint(1, 256, (PAGES, width), dtype=torch.uint8, generator=rng).to(
                device
            )

        self.kv = [buffer(width) for width in page_bytes]
        self.state = [buffer(32)] if state else []
        pointers, sizes, pages = _columns(self.kv)
        state_pointers, state_sizes, state_pages = _columns(self.state)
        self.kv_args = kv_args = SimpleNamespace(
            page_size=PAGE_SIZE,
            kv_data_ptrs=pointers,
            kv_data_lens=sizes,
            kv_item_lens=pages,
            state_types=[SimpleNamespace(value=state)] if state else [],
            state_data_ptrs=[state_pointers],
            state_data_lens=[state_sizes],
            state_item_lens=[state_pages],
        )
        self.buffers = handoff_buffers(kv_args, torch.device(device), stream or InlineStream())


def copy_pages(source_buffers, source_pages, target_buffers, target_pages):
    for source, target in zip(source_buffers, target_buffers, strict=True):
        target[list(target_pages)] = source[list(source_pages)].to(target.device)


class LateStream:
    """Like a busy GPU's: work reads memory only when `finish` is called, or someone waits."""

    def __init__(self):
        self.waits = 0
        self.queue = collections.deque()

    def submit(self, work):
        self.queue.append(pending := _Late(self, work))
        return pending

    def finish(self):
        while self.queue:
            pending = self.queue.popleft()
            pending.value = InlineStream().submit(pending.work).result()


class _Late:
    def __init__(self, stream, work):
        self._stream = stream
        self.work = work
        self.value = None

    def ready(self):
        return self.value is not None

    def result(self):
        if not self.ready():
            self._stream.waits += 1
            self._stream.finish()
        return self.value
