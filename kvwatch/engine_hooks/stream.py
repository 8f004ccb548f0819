"""Runs checksum work beside the engine's, without making the caller wait for the device."""

import threading
from collections.abc import Callable
from typing import Protocol

import torch

Upload = Callable[[torch.Tensor], torch.Tensor]
# Enqueues device work and returns its one-element result. It must not read from the device.
Work = Callable[[Upload], torch.Tensor]


class Pending(Protocol):
    def ready(self) -> bool: ...

    def result(self) -> int:
        """Blocks unless `ready`."""


class Stream(Protocol):
    """Work runs in the order submitted and never overlaps, so it can share scratch memory."""

    def submit(self, work: Work) -> Pending: ...


def side_stream(device: torch.device) -> Stream:
    return CudaStream(device) if device.type == "cuda" else InlineStream()


class _Done:
    def __init__(self, value: int) -> None:
        self._value = value

    def ready(self) -> bool:
        return True

    def result(self) -> int:
        return self._value


class InlineStream:
    """A CPU has no queue: the work is done when `submit` returns."""

    def __init__(self) -> None:
        self._lock = threading.Lock()

    def submit(self, work: Work) -> Pending:
        with self._lock, torch.inference_mode():
            return _Done(int(work(lambda tensor: tensor)))


class _CudaPending:
    def __init__(self, event: torch.cuda.Event, host: torch.Tensor) -> None:
        self._event = event
        self._host = host

    def ready(self) -> bool:
        return bool(self._event.query())  # type: ignore[no-untyped-call]

    def result(self) -> int:
        self._event.synchronize()
        return int(self._host)


class CudaStream:
    """Never waits for the forward stream: callers submit only pages that are already complete."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call]
        self._lock = threading.Lock()

    def submit(self, work: Work) -> Pending:
        with self._lock, torch.inference_mode(), torch.cuda.stream(self._stream):
            host = torch.empty((), dtype=torch.int64, device="cpu", pin_memory=True)
            host.copy_(work(self._upload), non_blocking=True)
            return _CudaPending(self._stream.record_event(), host)

    def _upload(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.pin_memory().to(self._device, non_blocking=True)
