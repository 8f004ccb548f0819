"""The records that the agent stores, and shares with its fleet, in the versioned envelope."""

import json
from typing import TypeVar

from pydantic import BaseModel, ConfigDict

from kvwatch.core import records
from kvwatch.engines import hook_files

AnyRecord = TypeVar("AnyRecord", bound="Record")


class Record(BaseModel):
    """Never changed in place, so that readers need no lock."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    @classmethod
    def decode(cls: type[AnyRecord], content: bytes) -> AnyRecord:
        return hook_files.decode(content, cls)

    def encode(self) -> bytes:
        fields = {"format": records.FORMAT_VERSION, **self.model_dump(mode="json")}
        return json.dumps(fields, separators=(",", ":")).encode()


def changed(record: AnyRecord, **fields: object) -> AnyRecord:
    return record.model_copy(update=fields)


def is_from_a_later_release(content: bytes) -> bool:
    try:
        return bool(json.loads(content)["format"] > records.FORMAT_VERSION)
    except (ValueError, LookupError, TypeError, RecursionError):
        return False
