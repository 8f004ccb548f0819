"""Moves work to the device and results back, without making the caller wait for either.

A transfer worker's thread may have no current device, and CUDA then opens a context on GPU 0, in
another rank's memory. So all that such a thread may call selects the device first.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Protocol, SupportsInt

import numpy as np
import numpy.typing as npt
import torch

Upload = Callable[[npt.NDArray[np.int64 | np.int32]], torch.Tensor]
# Enqueues device work and returns its one-element result. It must not read from the device.
Work = Callable[[Upload], torch.Tensor]


class Pending(Protocol):
    def ready(self) -> bool: ...

    def result(self) -> int:
        """Blocks unless `ready`."""


class Stream(Protocol):
    """Runs work beside the engine's, in the order submitted."""

    def submit(self, work: Work) -> Pending: ...


class _Done:
    def __init__(self, value: int) -> None:
        self._value = value

    def ready(self) -> bool:
        return True

    def result(self) -> int:
        return self._value


DONE = _Done(0)


class Bridge:
    """Copies to and from the device, on whichever stream is current. This one is a CPU's."""

    def upload(self, array: npt.NDArray[np.int64 | np.int32]) -> torch.Tensor:
        return torch.from_numpy(array)

    def fetch(self, value: torch.Tensor) -> Pending:
        """It is ready once all that was enqueued before it is done."""
        return _Done(int(value))

    def download(self, values: torch.Tensor) -> tuple[torch.Tensor, Pending]:
        """Their copy on the host, which is good once the other is ready."""
        return values, self.mark()

    def shared(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        """Host memory that a kernel can write to. Keep it until that kernel is done."""
        return torch.empty(count, dtype=dtype, device="cpu")

    def mark(self) -> Pending:
        """It is ready once all that was enqueued before it is done."""
        return DONE

    def follow(self, pending: Pending) -> None:
        """Order the current stream behind it. The host does not wait."""


class InlineStream:
    """A CPU has no queue: the work is done when `submit` returns."""

    def submit(self, work: Work) -> Pending:
        with torch.inference_mode():
            return _Done(int(work(torch.from_numpy)))


class _CudaPending:
    def __init__(self, event: torch.cuda.Event, host: SupportsInt, device: torch.device) -> None:
        self._device = device
        self.event = event
        self._host = host

    def ready(self) -> bool:
        with torch.cuda.device(self._device):
            return bool(self.event.query())  # type: ignore[no-untyped-call]

    def result(self) -> int:
        if not self.ready():
            with torch.cuda.device(self._device):
                self.event.synchronize()
        return int(self._host)


class CudaBridge(Bridge):
    """For the scheduler's thread, and for work on a `CudaStream`: both have their device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def upload(self, array: npt.NDArray[np.int64 | np.int32]) -> torch.Tensor:
        return torch.from_numpy(array).pin_memory().to(self._device, non_blocking=True)

    def fetch(self, value: torch.Tensor) -> Pending:
        host = torch.empty((), dtype=value.dtype, device="cpu", pin_memory=True)
        host.copy_(value, non_blocking=True)
        event = torch.cuda.current_stream(self._device).record_event()
        return _CudaPending(event, host, self._device)

    def download(self, values: torch.Tensor) -> tuple[torch.Tensor, Pending]:
        host = torch.empty(values.shape, dtype=values.dtype, device="cpu", pin_memory=True)
        host.copy_(values, non_blocking=True)
        return host, self.mark()

    def shared(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(count, dtype=dtype, device="cpu", pin_memory=True)

    def mark(self) -> Pending:
        return _CudaPending(torch.cuda.current_stream(self._device).record_event(), 0, self._device)

    def follow(self, pending: Pending) -> None:
        assert isinstance(pending, _CudaPending)
        torch.cuda.current_stream(self._device).wait_event(pending.event)


class CudaStream:
    """Never waits for the forward stream: callers submit only pages that are already complete."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._bridge = CudaBridge(device)
        self._stream = torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call]
        self._lock = threading.Lock()

    def submit(self, work: Work) -> Pending:
        # Leaving a stream selects the device that was current on entering it, so the order matters.
        with (
            self._lock,
            torch.inference_mode(),
            torch.cuda.device(self._device),
            torch.cuda.stream(self._stream),
        ):
            return self._bridge.fetch(work(self._bridge.upload))


@contextlib.contextmanager
def following(stream: object) -> Iterator[None]:
    """Enqueues on one of the engine's streams, behind the current one. With no such, on that."""
    if isinstance(stream, torch.cuda.Stream):
        stream.wait_stream(torch.cuda.current_stream(stream.device))
        with torch.cuda.stream(stream):
            yield
    else:
        yield


def has_kernels(device: torch.device) -> bool:
    """Whether the Triton kernels do its work, or their twins."""
    return device.type != "cpu"


def side_stream(device: torch.device) -> Stream:
    return CudaStream(device) if device.type == "cuda" else InlineStream()


def bridge_to(device: torch.device) -> Bridge:
    return CudaBridge(device) if device.type == "cuda" else Bridge()
