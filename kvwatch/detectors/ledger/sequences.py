"""What the ledger knows of each request that holds pages of a pool."""

import functools
import hashlib
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import torch

from kvwatch.core.findings import Kind
from kvwatch.detectors.device.layout import keys
from kvwatch.detectors.device.streams import DONE, Pending
from kvwatch.detectors.interface import Int64s, Seq, Violation

_PREFIX_SEED = 0x6B76
# Set in a page's prefix hash from the prompt's first image or the like on.
HAS_MEDIA = 2


@dataclass(frozen=True)
class Binding:
    """A request's pages, and the generation of each when it took them. Both in 32 bits."""

    pages: torch.Tensor
    generations: torch.Tensor
    # No other stream may read them before this.
    made: Pending


@dataclass(eq=False)
class SequenceState:
    seq: Seq
    serial: int
    # In the engine's table.
    row: int
    identity: int
    # The length of its output when it got its pages. With more, a step of its own has ended.
    outputs_at_start: int
    # The tokens that it had slots for when last bound, and how many of them have their KV.
    allocated: int = 0
    written: int = 0
    # Pages past the binding were claimed while decoding, and are its own.
    page_count: int = 0
    # The pages of a prefix that is still being loaded. Its binding begins after them.
    awaited_pages: int = 0
    binding: Binding | None = None
    # Until its first step: the pages that it was restored into, and the seals that they must have.
    restored: tuple[torch.Tensor, torch.Tensor] | None = None
    prefix_hashes: torch.Tensor | None = None
    decoding: bool = False
    # Its KV is copied in, by whole pages. While in doubt, any part of it may or may not be there.
    is_copied: bool = False
    is_in_doubt: bool = False
    # From this position on, its KV was made from wrong inputs.
    spoilt_from: int | None = None
    # Why the inputs of one of its passes were not checked.
    unchecked: str | None = None
    # The last reads and scrubs of its pages, for their earlier owners.
    earlier_reads: Pending = DONE
    sealed_pages: int = 0
    seal_after: float = 0.0
    violation: Violation | None = None
    reported: bool = False
    # Set on every rank, once they have agreed to fail it.
    failed: Kind | None = None

    def sound_tokens(self) -> int:
        """Tokens whose KV others may use. A request that began with a gap never fills it."""
        is_whole = self.decoding and self.written >= self.allocated
        written = self.seq.committed_tokens if is_whole else self.written
        return written if self.spoilt_from is None else min(written, self.spoilt_from)

    def landed_tokens(self) -> int:
        """Tokens whose KV is certainly in memory: the step that wrote them has given its result."""
        outputs, is_short = self.seq.output_tokens, self.written < self.allocated
        if outputs <= self.outputs_at_start or (is_short and not self.decoding):
            return 0
        return min(self.seq.prompt_tokens + outputs - 1, self.seq.committed_tokens)


def identity_of(seq: Seq) -> int:
    digest = hashlib.blake2b(ascii(seq.identity).encode(), digest_size=4).digest()
    return int.from_bytes(digest, "little") >> 1


@functools.cache
def _place_keys(page_size: int) -> Int64s:
    return keys(np.arange(page_size), _PREFIX_SEED)


@functools.cache
def _page_keys(count: int) -> Int64s:
    return keys(np.arange(count), ~_PREFIX_SEED % 2**64)


def prefix_hashes(seq: Seq, pages: int, page_size: int) -> npt.NDArray[np.int32]:
    """For each page, a hash of all tokens and media up to its end, or 0 if there is none."""
    hashes, tokens, media = np.zeros(pages, dtype=np.int32), seq.token_ids(), seq.media
    if media is None:
        return hashes
    for span, number in media:
        tokens[span.start : span.stop] ^= number % 2**63
    whole = min(pages, len(tokens) // page_size)
    matrix = tokens[: whole * page_size].reshape(whole, page_size)
    own = matrix.dot(_place_keys(page_size)) + 1
    sums = (own * _page_keys(1 << whole.bit_length())[:whole]).cumsum()
    hashes[:whole] = sums >> 33 & ~HAS_MEDIA | 1
    if media:
        hashes[min(span.start for span, _ in media) // page_size : whole] |= HAS_MEDIA
    return hashes
