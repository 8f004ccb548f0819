"""The key behind markers and passes, as the agent hands it to the node's engines."""

from dataclasses import dataclass, field

from kvwatch.core import records
from kvwatch.core.errors import FormatError


@dataclass(frozen=True)
class CanaryKey:
    hex: str = field(repr=False)

    @classmethod
    def decode(cls, content: bytes) -> bytes:
        try:
            return bytes.fromhex(records.decode(content)["hex"])
        except (KeyError, TypeError, ValueError):
            raise FormatError("it holds no key") from None
