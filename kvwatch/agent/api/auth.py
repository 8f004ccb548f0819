"""Who may call what, how often, and with how large a body."""

import base64
import contextlib
import threading
from collections.abc import Callable
from typing import NoReturn
from urllib.parse import urlsplit

from fastapi import HTTPException, Request

from kvwatch.agent.config.credentials import Credential, Keyring, Role
from kvwatch.agent.config.values import split_address
from kvwatch.engines.http import is_loopback

_MAX_CALLERS = 10_000
MAX_BODY_BYTES = 1 << 20
_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip", "via")


class Rate:
    """A token bucket for each caller."""

    def __init__(self, what: str, per_s: int, burst: int, clock: Callable[[], float]) -> None:
        self._refusal = f"too many {what}: the limit is {per_s} a second, in bursts of {burst}"
        self._per_s = per_s
        self._burst = burst
        self._clock = clock
        self._lock = threading.Lock()
        self._buckets: dict[str, tuple[float, float]] = {}

    def spend(self, caller: str) -> None:
        with self._lock:
            now = self._clock()
            tokens, at = self._buckets.pop(caller, (self._burst, now))
            tokens = min(self._burst, tokens + (now - at) * self._per_s)
            self._buckets[caller] = (tokens - 1 if tokens >= 1 else tokens, now)
            if len(self._buckets) > _MAX_CALLERS:
                del self._buckets[next(iter(self._buckets))]
        if tokens < 1:
            raise HTTPException(429, self._refusal, {"Retry-After": "1"})


def refusal(request: Request) -> tuple[int, str] | None:
    """Judged from the headers, before any of the body is read."""
    headers = request.headers
    if "transfer-encoding" in headers:
        return 411, "the body needs a Content-Length"
    if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
        return 413, "the body is larger than the limit of 1 MiB"
    # Browsers set these themselves. A link from an incident to a page or a runbook is welcome.
    site, origin = headers.get("sec-fetch-site"), headers.get("origin")
    if site:
        is_foreign = site not in ("same-origin", "none")
    else:
        is_foreign = bool(origin) and str(origin).partition("://")[2] != headers.get("host")
    is_a_page = request.scope["path"] == "/" or request.scope["path"].startswith("/runbooks/")
    if is_foreign and not (is_a_page and request.method == "GET" and not origin):
        return 403, "a web page from another site may not call this agent"
    return None


class Auth:
    """Its methods are dependencies of routes. A valid disable is never limited."""

    def __init__(self, keyring: Keyring, listen: str, clock: Callable[[], float]) -> None:
        self._keyring = keyring
        self._listens_on_loopback = is_loopback(split_address(listen)[0])
        self._reads = Rate("reads", 100, 500, clock)
        self._changes = Rate("changes", 10, 100, clock)
        self._failures = Rate("failed credentials", 5, 50, clock)

    async def reader(self, request: Request) -> None:
        if not self._is_local(request):
            self._require(request, "read")
        self._reads.spend(_caller(request))

    async def disabler(self, request: Request) -> Credential:
        return self._require(request, "disable")

    async def admin(self, request: Request) -> Credential:
        credential = self._require(request, "admin")
        self._changes.spend(credential.name)
        return credential

    def turn_away(self, request: Request, why: str, scheme: str = "Bearer") -> NoReturn:
        self._failures.spend(_caller(request))
        raise HTTPException(401, why, {"WWW-Authenticate": f'{scheme} realm="kvwatch"'})

    def _is_local(self, request: Request) -> bool:
        """Another name for loopback may be a web page's own, and a proxy may be open to anyone."""
        host = ""
        with contextlib.suppress(ValueError):
            host = urlsplit(f"//{request.headers.get('host', '')}").hostname or ""
        is_proxied = any(name in request.headers for name in _PROXY_HEADERS)
        return self._listens_on_loopback and is_loopback(host) and not is_proxied

    def _require(self, request: Request, role: Role) -> Credential:
        scheme, _, offered = request.headers.get("authorization", "").partition(" ")
        token = offered.strip().encode() if scheme.lower() == "bearer" else b""
        # A browser repeats a password unasked, so one is good only for reading.
        if scheme.lower() == "basic" and role == "read":
            with contextlib.suppress(ValueError):
                token = base64.b64decode(offered).partition(b":")[2]
        credential = self._keyring.find(token)
        if credential is None:
            scheme = "Basic" if request.scope["path"] == "/" else "Bearer"
            self.turn_away(request, "a valid bearer token is needed", scheme)
        if not credential.may(role):
            raise HTTPException(403, f"the credential {credential.name} may only {credential.role}")
        return credential


def _caller(request: Request) -> str:
    return request.client.host if request.client else ""
