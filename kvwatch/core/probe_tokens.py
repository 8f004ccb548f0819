"""Probe tokens: request ids that let a canary's probe into a disabled model.

A token is signed with the deployment's key, for one model and one prompt, and expires. An engine
takes each token once.
"""

import hashlib
import hmac
import re
import secrets
from array import array
from collections.abc import Iterable
from dataclasses import dataclass

PREFIX = "kvwatch-probe-"
VALID_FOR_S = 600
PATTERN = re.compile(rf"({PREFIX}1-(\d{{1,12}})-[0-9a-f]{{16}}-([0-9a-f]{{32}}))-([0-9a-f]{{32}})")


@dataclass(frozen=True)
class ProbeToken:
    expires: int
    prompt_digest: str


def digest(token_ids: Iterable[int]) -> str:
    return hashlib.sha256(array("q", token_ids)).hexdigest()[:32]


def sign(key: bytes, model: str, prompt_digest: str, now: float) -> str:
    claim = f"{PREFIX}1-{int(now) + VALID_FOR_S}-{secrets.token_hex(8)}-{prompt_digest}"
    return f"{claim}-{_signature(key, model, claim)}"


def read(request_id: str, key: bytes | None, model: str, now: float) -> ProbeToken | None:
    """None unless `request_id` is a token that holds now."""
    match = PATTERN.fullmatch(request_id) if request_id.isascii() else None
    if not (key and match and hmac.compare_digest(match[4], _signature(key, model, match[1]))):
        return None
    return ProbeToken(int(match[2]), match[3]) if now <= int(match[2]) else None


def _signature(key: bytes, model: str, claim: str) -> str:
    return hmac.digest(key, f"{claim} {model}".encode(errors="replace"), "sha256").hex()[:32]
