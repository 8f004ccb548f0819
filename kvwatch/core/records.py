"""The versioned JSON envelope of every file in the shared folder."""

import dataclasses
import json
from typing import Any

from kvwatch.core.errors import FormatError

FORMAT_VERSION = 1


def encode(record: Any) -> bytes:
    """Serialise a dataclass."""
    return json.dumps({"format": FORMAT_VERSION, **dataclasses.asdict(record)}).encode()


def decode(content: bytes) -> dict[str, Any]:
    """Return the record's fields. Readers ignore fields that they do not know."""
    try:
        fields = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise FormatError("it is not JSON") from error
    version = fields.pop("format", None) if isinstance(fields, dict) else None
    if version != FORMAT_VERSION:
        raise FormatError(f"it has format {version!r}, and this release reads {FORMAT_VERSION}")
    return dict(fields)
