"""What the ledger knows of each request that holds pages."""

import functools
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from kvwatch.core.findings import Kind
from kvwatch.detectors.evidence import Violation
from kvwatch.engine_hooks.digest import keys
from kvwatch.engine_hooks.ledger.table import GENERATION

_IDENTITY = ("cache_salt", "extra_key", "lora_id")
_LINEAGE_SEED = 0x6B76


@dataclass(frozen=True)
class Binding:
    """A request's pages, and the generation of each when it took them. Both in 32 bits."""

    pages: torch.Tensor
    generations: torch.Tensor

    def lost(self, cells: torch.Tensor) -> torch.Tensor:
        """`cells` are the table's present rows for its pages."""
        return cells[:, GENERATION] != self.generations


@dataclass(eq=False)
class Holder:
    req: Any
    serial: int
    # Its row of the engine's page table.
    row: int
    identity: int
    # The length of its output when it got its pages. Any more, and a step of its own has ended.
    outputs_at_start: int
    # Its tokens when last bound, and how many of them have their KV.
    tokens: int = 0
    written: int = 0
    # Pages past the binding were claimed while decoding, and are its own.
    page_count: int = 0
    binding: Binding | None = None
    lineages: torch.Tensor | None = None
    decoding: bool = False
    sealed_pages: int = 0
    seal_after: float = 0.0
    violation: Violation | None = None
    reported: bool = False
    # Set on every rank, once they have agreed to fail it.
    failed: Kind | None = None

    def landed_tokens(self) -> int:
        """Tokens whose KV is certainly in memory: the step that wrote them has given its result."""
        outputs = len(self.req.output_ids)
        if outputs <= self.outputs_at_start or (self.written < self.tokens and not self.decoding):
            return 0
        return len(self.req.origin_input_ids) + outputs - 1


def note_identity(req: Any, given: Mapping[str, Any]) -> None:
    """From what its constructor was `given`, before the engine can drop or merge any part."""
    req._kvwatch_identity = [given.get(name) or None for name in _IDENTITY]


def identity_of(req: Any) -> int:
    digest = hashlib.blake2b(ascii(req._kvwatch_identity).encode(), digest_size=4).digest()
    return int.from_bytes(digest, "little") >> 1


def exemption(req: Any) -> str | None:
    """Why the engine may move this request's pages behind the ledger's back."""
    if req.beam_group is not None:
        return "beam_search"
    if req.session is not None and req.session.streaming:
        return "streaming_session"
    return None if hasattr(req, "_kvwatch_identity") else "not_seen_arriving"


@functools.cache
def _place_keys(page_size: int) -> npt.NDArray[np.int64]:
    return keys(np.arange(page_size), _LINEAGE_SEED)


def lineages(req: Any, pages: int, page_size: int) -> npt.NDArray[np.int32]:
    """For each page, a hash of all tokens up to its end. 0 where they do not say what it holds."""
    hashes = np.zeros(pages, dtype=np.int32)
    if req.multimodal_inputs is not None:  # the engine matches media by more than their tokens
        return hashes
    parts = [np.asarray(ids, dtype=np.int64) for ids in (req.origin_input_ids, req.output_ids)]
    tokens = np.concatenate(parts)
    whole = min(pages, len(tokens) // page_size)
    matrix = tokens[: whole * page_size].reshape(whole, page_size)
    own = np.einsum("ij,j", matrix, _place_keys(page_size)) + 1
    hashes[:whole] = np.cumsum(own * keys(np.arange(whole), ~_LINEAGE_SEED % 2**64)) >> 33 | 1
    return hashes
