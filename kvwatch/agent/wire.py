"""The records that the agent stores, and shares through etcd, in the versioned envelope."""

import json
from typing import TypeVar

import pydantic
from pydantic import BaseModel, ConfigDict

from kvwatch.core import records
from kvwatch.core.errors import FormatError


class Record(BaseModel):
    """Never changed in place, so that readers need no lock."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    def encode(self) -> bytes:
        fields = {"format": records.FORMAT_VERSION, **self.model_dump(mode="json")}
        return json.dumps(fields, separators=(",", ":")).encode()


AnyRecord = TypeVar("AnyRecord", bound=Record)


def decode(kind: type[AnyRecord], content: bytes) -> AnyRecord:
    try:
        return kind.model_validate(records.decode(content))
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        raise FormatError(f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None


def changed(record: AnyRecord, **fields: object) -> AnyRecord:
    return record.model_copy(update=fields)


def is_from_a_later_release(content: bytes) -> bool:
    try:
        return bool(json.loads(content)["format"] > records.FORMAT_VERSION)
    except (ValueError, LookupError, TypeError, RecursionError):
        return False
