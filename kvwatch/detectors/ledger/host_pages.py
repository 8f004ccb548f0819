"""What each page of a host pool holds. The table is on the host too, so it takes no GPU memory."""

import collections
import threading
from collections.abc import Callable, Sequence

import numpy as np
import numpy.typing as npt
import torch

from kvwatch.detectors.device.streams import Pending
from kvwatch.detectors.interface import Int64s
from kvwatch.detectors.ledger.page_table import STRANGER

# A page's label: the columns of the page table that go with its content. All 0 is "unknown".
LABEL_OWNER, LABEL_WRITTEN, LABEL_PREFIX_HASH, LABEL_IDENTITY, LABEL_SEAL = range(5)
Labels = npt.NDArray[np.int32]
_UNWRITTEN = (STRANGER, 0, 0, 0, 0)
_REMEMBERED_FAILURES = 1024


class HostPages:
    """For the scheduler's thread and those of the storage."""

    def __init__(self, pages: int, page_size: int, drop: Callable[[list[str]], None]) -> None:
        """`drop` removes entries from storage, without waiting for that."""
        self.page_size = page_size
        self._drop = drop
        self._lock = threading.Lock()
        self._labels: Labels = np.zeros((pages, len(_UNWRITTEN)), dtype=np.int32)
        # The key under which each page was stored or fetched.
        self._keys = np.empty(pages, dtype=object)
        # Labels that are on their way from the device, and which of those each page waits for.
        self._arriving = collections.deque[tuple[int, Int64s, torch.Tensor, Pending]]()
        self._awaited = np.zeros(pages, dtype=np.int64)
        self._copies = 0
        self._failed = collections.deque[int](maxlen=_REMEMBERED_FAILURES)

    def allocated(self, pages: Int64s) -> None:
        with self._lock:
            self._labels[pages], self._keys[pages], self._awaited[pages] = _UNWRITTEN, None, 0

    def copied(self, pages: Int64s, labels: torch.Tensor, arrival: Pending) -> None:
        """From the device."""
        with self._lock:
            self._copies += 1
            self._awaited[pages] = self._copies
            self._arriving.append((self._copies, pages, labels, arrival))
            self._receive(0)

    def fetched(self, pages: Int64s, labels: Labels) -> None:
        """From storage."""
        with self._lock:
            self._labels[pages] = labels

    def keyed(self, pages: Int64s, keys: Sequence[str]) -> None:
        with self._lock:
            self._keys[pages] = keys

    def labels(self, pages: Int64s) -> Labels:
        """They left the device before the pages did, so once those are here this does not wait."""
        with self._lock:
            self._receive(int(self._awaited[pages].max(initial=0)))
            return self._labels[pages]

    def discard(self, pages: Int64s) -> None:
        """Whoever hits on one of them is failed, and it leaves storage."""
        with self._lock:
            self._labels[pages] = _UNWRITTEN
            keys = [key for key in self._keys[pages] if key]
        if keys:
            self._drop(keys)

    def discard_work_of(self, serial: int) -> None:
        """A failed request may have computed any of its pages from another's KV."""
        with self._lock:
            self._failed.append(serial)
            pages = np.flatnonzero(self._labels[:, LABEL_OWNER] == serial)
        self.discard(pages)

    def _receive(self, awaited: int) -> None:
        while self._arriving and (self._arriving[0][0] <= awaited or self._arriving[0][3].ready()):
            copy, pages, arrived, arrival = self._arriving.popleft()
            arrival.result()
            labels, is_current = arrived.numpy(), self._awaited[pages] == copy
            if self._failed:
                labels[np.isin(labels[:, LABEL_OWNER], self._failed)] = _UNWRITTEN
            self._labels[pages[is_current]] = labels[is_current]


def is_spoilt(labels: Labels, page_size: int) -> npt.NDArray[np.bool_]:
    """Which pages nobody may read."""
    return np.asarray((labels[:, LABEL_WRITTEN] < page_size) & (labels[:, LABEL_OWNER] != 0))
