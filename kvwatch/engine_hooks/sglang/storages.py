"""HiCache's storage back ends, as places to keep a seal beside each entry."""

import abc
import contextlib
import functools
import hashlib
import os
import re
import tempfile
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from kvwatch.detectors.device.layout import keys as spread
from kvwatch.detectors.interface import Storage
from kvwatch.detectors.ledger import stored_seals

# Of each page. The device's seal, which travels in the stored one, then reads every layer.
_SAMPLED_BYTES = 256


@functools.cache
def _places(size: int) -> torch.Tensor:
    return torch.from_numpy((spread(np.arange(_SAMPLED_BYTES), 0) >> 8) % size)


class _Backend(abc.ABC):
    def __init__(self, controller: Any, transfers: Iterable[Any], device_layout: object) -> None:
        """`transfers` name the other pools that go with the pages, such as a sparse index's."""
        self._backend, self._page_size = controller.storage_backend, controller.page_size
        self._others = sorted(
            transfer.name
            for transfer in transfers
            if str(transfer.indices_from_pool) == "kv" and "draft" not in str(transfer.name)
        )
        others = (controller.mem_pool_host.get_pool(name) for name in self._others)
        self._pools = [controller.storage_host_pool, *others]
        # An engine that lays its pages out otherwise finds no seal, and not a wrong one.
        pages = [(pool.layout, tuple(page.shape)) for pool, page in self._read(0)]
        layout = (stored_seals.FORMAT, device_layout, pages, self._shard())
        self._suffix = f".kvwatch-{zlib.crc32(repr(layout).encode()):08x}"

    def digest(self, host_page: int) -> bytes:
        digest = hashlib.blake2b(digest_size=8)
        for _, page in self._read(host_page):
            digest.update(page.take(_places(page.numel())).numpy().tobytes())
        return digest.digest()

    def has_entry(self, key: str) -> bool:
        """An index is evicted on its own, so a sealed entry with one may be rewritten in part."""
        may_change = self._others and self.read_seals([key], 0)[0]
        return not may_change and bool(self._backend.batch_exists([key]))

    @abc.abstractmethod
    def read_seals(self, keys: Sequence[str], number: int) -> list[bytes]: ...

    def _read(self, host_page: int) -> list[tuple[Any, torch.Tensor]]:
        first = host_page * self._page_size
        pages = ((pool, pool.get_data_page(first, flat=False)) for pool in self._pools)
        return [(pool, page.view(torch.uint8)) for pool, page in pages if page.numel()]

    @abc.abstractmethod
    def _shard(self) -> object:
        """What tells this rank's entries from another's."""


class _Files(_Backend):
    """A seal is named like an entry, so the engine evicts and clears it like one."""

    def read_seals(self, keys: Sequence[str], number: int) -> list[bytes]:
        return [self._read_seal(self._seal(key, number)) for key in keys]

    def create_seal(self, key: str, number: int, seal: bytes) -> None:
        path = self._seal(key, number)
        # A full disk leaves the entry without a seal, which its readers count.
        with contextlib.suppress(OSError), tempfile.TemporaryDirectory(dir=path.parent) as folder:
            (draft := Path(folder, "seal")).write_bytes(seal)
            os.link(draft, path)

    def drop(self, key: str, seals: int) -> None:
        for pool in (None, *self._others):
            for name in self._backend._get_component_keys(key, pool):
                self._path(name).unlink(missing_ok=True)
                if self._backend.metadata_cache is not None:
                    self._backend.metadata_cache.remove(name)
        for number in range(seals):
            self._seal(key, number).unlink(missing_ok=True)

    def _read_seal(self, path: Path) -> bytes:
        try:
            self._backend._evictor.touch(path.stem, str(path))
            return path.read_bytes()
        except OSError:
            return b""

    def _seal(self, key: str, number: int) -> Path:
        return self._path(f"{key}{self._suffix}-{number}{self._backend.config_suffix}")

    def _path(self, name: str) -> Path:
        return Path(self._backend.file_path, f"{name}.bin")

    def _shard(self) -> object:
        return None


class _Mooncake(_Backend):
    def read_seals(self, keys: Sequence[str], number: int) -> list[bytes]:
        found = self._backend.store.get_batch([self._seal(key, number) for key in keys])
        return [seal or b"" for seal in found] if len(found) == len(keys) else [b""] * len(keys)

    def create_seal(self, key: str, number: int, seal: bytes) -> None:
        self._backend.store.put(self._seal(key, number), seal)

    def drop(self, key: str, seals: int) -> None:
        """With every rank's part of it."""
        self._backend.store.remove_by_regex(f"^{re.escape(self._tagged(key))}.*", force=True)

    def _seal(self, key: str, number: int) -> str:
        return f"{self._tagged(key)}{self._suffix}-{number}"

    def _tagged(self, key: str) -> str:
        return str(self._backend._tag_keys([key])[0])

    def _shard(self) -> object:
        backend = self._backend
        own = backend.mla_suffix if backend.is_mla_backend else backend.mha_suffix
        return backend.unified_suffixes or own


def open_storage(
    controller: Any, transfers: Iterable[Any], device_layout: object
) -> Storage | None:
    """The one that is attached now. None if it cannot hold seals."""
    kinds: dict[str, type[_Files | _Mooncake]] = {"file": _Files, "mooncake": _Mooncake}
    kind = kinds.get(controller.storage_backend_type)
    try:
        return kind(controller, transfers, device_layout) if kind else None
    except NotImplementedError:  # the host pool of keys and values that differ in size
        return None
