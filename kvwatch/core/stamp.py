"""The stamp: prefill's account of a handoff, in seven words that travel with its metadata."""

import dataclasses
import struct
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

from kvwatch.core.findings import CROSS_REQUEST, Kind

WORDS = 7
CHECKSUM_BITS = 48
# Seven bytes a word keep every value below 2**63, where signed and unsigned rows agree.
_WORD_BYTES = 7
_MAGIC = b"kw"
# The same bytes follow both. A reader that does not know the second acts on nothing in them.
_VERSION, _PROVISIONAL = 1, 0x81
_BODY = struct.Struct("<2sBBB5I" + "I6s" * 2)
_SEAL = struct.Struct("<I")
_FULL, _SHARED_ID, _REFUSED, _TRUNCATES = 1, 2, 4, 8
# The flags' top four bits number a fault among these.
_FAULTS = (None, *CROSS_REQUEST)


class Unhashed(Enum):
    """Why a stamp has no checksum. The values are on the wire."""

    CHECKSUM_OFF = 1
    UNKNOWN_POOL = 2
    UNSUPPORTED_TRANSPORT = 3
    UNSUPPORTED_PARALLELISM = 4
    HOOK_ERROR = 5
    # Prefill gave the request up, and freed its pages, while they were being sent.
    ABORTED = 6
    NO_KV_BUFFERS = 7


class NoStamp(Enum):
    """Why a row gave no stamp. The values are reported as the reason for skipping."""

    ABSENT = "peer_without_hooks"
    OTHER_VERSION = "peer_stamp_version"
    TORN = "unreadable_stamp"


@dataclass(frozen=True)
class PromptId:
    """A prompt as it reached a node, before the engine could cut or replace it."""

    crc: int
    tokens: int


@dataclass(frozen=True)
class Checksum:
    """Values are comparable only under equal layouts. No layout is 0."""

    layout: int
    value: int


@dataclass(frozen=True, kw_only=True)
class Stamp:
    prompt: PromptId
    # The KV of `tokens` tokens from position `start` went to the transport, in `pages` pages.
    start: int
    tokens: int
    pages: int
    kv: Checksum | None = None
    state: Checksum | None = None
    full: bool = False
    unhashed: Unhashed | None = None
    # Prefill saw this handoff id on another request too.
    shared_id: bool = False
    # Prefill rejected the request for something other than its length.
    refused: bool = False
    # Prefill cuts prompts to its limit, and this one reached it. `prompt` may be the part left.
    truncates: bool = False
    # What prefill's ledger found wrong with the pages.
    fault: Kind | None = None
    # Prefill runs an unknown version, so what this says may fail no request.
    is_provisional: bool = False

    def encode(self, handoff_id: int) -> list[int]:
        if self.fault not in _FAULTS:
            # A caller can cause it, and older readers disable the model for a fault that is new.
            refusal = dataclasses.replace(self, fault=None, refused=True, tokens=0, pages=0)
            return refusal.encode(handoff_id)
        flags = _FULL * self.full | _SHARED_ID * self.shared_id | _REFUSED * self.refused
        flags |= _TRUNCATES * self.truncates
        body = _BODY.pack(
            _MAGIC,
            _PROVISIONAL if self.is_provisional else _VERSION,
            flags | _FAULTS.index(self.fault) << 4,
            self.unhashed.value if self.unhashed else 0,
            *(self.prompt.crc, self.prompt.tokens, self.start, self.tokens, self.pages),
            *_pack(self.kv),
            *_pack(self.state),
        )
        raw = body + _seal(handoff_id, body)
        return [
            int.from_bytes(raw[at : at + _WORD_BYTES], "little")
            for at in range(0, len(raw), _WORD_BYTES)
        ]


def decode(handoff_id: int, words: Sequence[int]) -> Stamp | NoStamp:
    """The seal covers the id too, so another request's stamp reads as torn."""
    if not any(words):
        return NoStamp.ABSENT
    if len(words) != WORDS or not all(0 <= word < 1 << 8 * _WORD_BYTES for word in words):
        return NoStamp.OTHER_VERSION
    raw = b"".join(word.to_bytes(_WORD_BYTES, "little") for word in words)
    body, seal = raw[: _BODY.size], raw[_BODY.size :]
    magic, version, flags, unhashed, crc, asked, start, tokens, pages, *sums = _BODY.unpack(body)
    if words[0] and (magic != _MAGIC or version not in (_VERSION, _PROVISIONAL)):
        return NoStamp.OTHER_VERSION
    if not words[0] or seal != _seal(handoff_id, body):
        return NoStamp.TORN
    return Stamp(
        prompt=PromptId(crc, asked),
        start=start,
        tokens=tokens,
        pages=pages,
        kv=_unpack(*sums[:2]),
        state=_unpack(*sums[2:]),
        full=bool(flags & _FULL),
        unhashed=next((reason for reason in Unhashed if reason.value == unhashed), None),
        shared_id=bool(flags & _SHARED_ID),
        refused=bool(flags & _REFUSED),
        truncates=bool(flags & _TRUNCATES),
        fault=_FAULTS[flags >> 4] if flags >> 4 < len(_FAULTS) else Kind.FOREIGN_PAGE,
        is_provisional=version == _PROVISIONAL,
    )


def _seal(handoff_id: int, body: bytes) -> bytes:
    return _SEAL.pack(zlib.crc32((handoff_id % 2**64).to_bytes(8, "little") + body))


def _pack(checksum: Checksum | None) -> tuple[int, bytes]:
    layout, value = (checksum.layout, checksum.value) if checksum else (0, 0)
    return layout, value.to_bytes(CHECKSUM_BITS // 8, "little")


def _unpack(layout: int, value: bytes) -> Checksum | None:
    return Checksum(layout, int.from_bytes(value, "little")) if layout else None
