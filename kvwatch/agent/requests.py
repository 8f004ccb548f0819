"""What the API accepts: sizes, and text that is safe to store and log."""

from typing import Annotated

from fastapi import HTTPException, Request
from pydantic import AfterValidator, BaseModel, ConfigDict, StringConstraints

from kvwatch.agent.credentials import Token
from kvwatch.core.modes import Mode
from kvwatch.core.text import printable

MAX_BODY_BYTES = 1 << 20
MAX_REASON_CHARS = 1000
MAX_MODEL_CHARS = 500


def _exact_name(name: str) -> str:
    if not name.isprintable():
        raise ValueError("a model name must be printable")
    return name


def _one_line(text: str) -> str:
    return printable(" ".join(text.split()), MAX_REASON_CHARS)


ModelName = Annotated[
    str, StringConstraints(min_length=1, max_length=MAX_MODEL_CHARS), AfterValidator(_exact_name)
]
Line = Annotated[
    str,
    StringConstraints(strip_whitespace=True, min_length=1, max_length=MAX_REASON_CHARS),
    AfterValidator(_one_line),
]


class _Change(BaseModel):
    model_config = ConfigDict(extra="forbid")
    # As the caller states it: the token is shared, so it names nobody.
    by: Line = "admin"


class Disable(_Change):
    reason: Line


class Enable(Disable):
    force: bool = False


class SetMode(_Change):
    mode: Mode


def require(token: Token, request: Request) -> None:
    if not token.opens(request.headers.get("authorization")):
        raise HTTPException(401, "a valid bearer token is needed", {"WWW-Authenticate": "Bearer"})


def size_problem(request: Request) -> tuple[int, str] | None:
    """Judged from the headers, before any of the body is read."""
    if "transfer-encoding" in request.headers:
        return 411, "the body needs a Content-Length"
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        return 413, "the body is larger than the limit of 1 MiB"
    return None
