"""A pool's content, where this process can reach it."""

from collections.abc import Callable

import torch

from kvwatch.detectors.device.buffers import PagedBuffers
from kvwatch.detectors.device.digest import Digester

# A transfer writes whole pages, so one word of each in every buffer will show it.
_SAMPLE = 0x9E3779B1


class LocalBytes:
    is_remote = False

    def __init__(self, buffers: PagedBuffers, after_forward: Callable[[], None]) -> None:
        """`after_forward` orders the current stream behind the forward pass in flight."""
        self.digester = Digester(buffers)
        self._after_forward = after_forward

    def digest(self, pages: torch.Tensor, then: Callable[[torch.Tensor], None]) -> None:
        then(self.digester(pages, _SAMPLE, ends=False))

    def zero(self, pages: torch.Tensor | None) -> None:
        self._after_forward()
        if pages is None:
            self.digester.buffers.zero_all()
        else:
            self.digester.buffers.zero_on_device(pages)
