"""The versioned JSON envelope of every file in the shared folder."""

import dataclasses
import json
from typing import Any

from kvwatch.core import documents
from kvwatch.core.messages import FormatError

FORMAT_VERSION = 1


def encode(record: Any) -> bytes:
    """Serialise a dataclass."""
    return json.dumps({"format": FORMAT_VERSION, **_fields(record)}, default=_fields).encode()


def _fields(record: Any) -> dict[str, Any]:
    """`dataclasses.asdict` would copy every value, and an engine encodes a report each second."""
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def decode(content: bytes) -> dict[str, Any]:
    """Return the record's fields. Readers ignore fields that they do not know."""
    try:
        fields = documents.parse(content)
    except ValueError as error:
        raise FormatError("it is not JSON") from error
    if not isinstance(fields, dict):
        raise FormatError("it is not a JSON object")
    version = fields.pop("format", None)
    if type(version) is not int:
        raise FormatError("it names no format")
    if version != FORMAT_VERSION:
        raise FormatError(f"it has format {version}, and this release reads {FORMAT_VERSION}")
    return fields
