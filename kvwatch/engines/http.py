"""Checks the addresses of engines and routers, and calls them.

Bodies may hold leaked data or keys, so no error ever quotes one.
"""

import contextlib
import ipaddress
import re
from dataclasses import dataclass, field
from typing import Any

import httpx

from kvwatch.core import documents
from kvwatch.core.messages import InputError, KvwatchError, printable
from kvwatch.engines.transport import Bounded, cause, fresh_connections

_NOT_AN_ADDRESS = "is not an address such as http://127.0.0.1:8000"
_NO_CREDENTIALS = "a URL must not hold credentials; set KVWATCH_API_KEY instead"
_LOOKUP_TIMEOUT_S = 10.0
_API_KEY = "KVWATCH_API_KEY"


def parse_url(text: str) -> httpx.URL:
    """An http or https URL that can be connected to. Its ValueError quotes nothing."""
    try:
        url = httpx.URL(text.strip())
        url.raw_host.decode().encode("idna")  # as a socket will
        is_http = url.scheme in ("http", "https") and url.host
    except (httpx.InvalidURL, ValueError):
        raise ValueError("is not a valid URL") from None
    if not is_http:
        raise ValueError(_NOT_AN_ADDRESS)
    if url.port is not None and not 0 < url.port < 65536:
        raise ValueError("has a port outside 1 to 65535")
    return url


def base_url(text: str) -> str:
    """Check a server's address as a person types it. A final `/` or `/v1` is dropped."""
    try:
        url = parse_url(text)
        if url.userinfo or "?" in text or "#" in text:
            raise ValueError(_NOT_AN_ADDRESS)
    except ValueError as error:
        # In a mistyped address, a password can be taken for any other part.
        cause = _NO_CREDENTIALS if "@" in text else f"{printable(text)!r} {error}"
        raise InputError(cause) from None
    path = url.raw_path.decode().rstrip("/").removesuffix("/v1")
    return f"{url.scheme}://{url.netloc.decode()}{path}"


def is_on_own_host(address: str) -> bool:
    """Whether it means another server on each host."""
    return httpx.URL(address).host in ("127.0.0.1", "localhost", "::1", "0.0.0.0")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def without_rank(listed: str) -> str:
    """A router lists a data-parallel engine once for each rank, as URL@rank."""
    return re.sub(r"@[0-9]+\Z", "", listed)


def worker_url(listed: str) -> str:
    """The engine that a router lists so. One that `base_url` refuses keeps a name fit to show."""
    address = without_rank(listed)
    try:
        return base_url(address)
    except InputError:
        return printable(re.sub(r"(?s)(?<=://).*@|\A[^/]*@", "", address[:2000], count=1))


@dataclass(frozen=True)
class OtherKey:
    """Sent in place of the API key, if it has a value."""

    # The setting to mend if the server refuses.
    name: str
    value: str | None = field(repr=False)


class UnavailableError(KvwatchError):
    """The server gave no usable answer, which says nothing about leaks."""


class BusyError(UnavailableError):
    """The server is limiting requests."""


class RefusedError(UnavailableError):
    """The server turned the request down, or let it hang."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class NoAnswerError(RefusedError):
    """The server let the request hang."""


def check_status(url: str, status: int, key_name: str = _API_KEY) -> None:
    if status in (401, 403):
        raise InputError(f"{url} answered {status}: set {key_name} to a valid key")
    if status == 429:
        raise BusyError(f"{url} answered 429: it is limiting requests")
    if not 200 <= status < 300:
        raise RefusedError(f"HTTP {status}", status)


class Client:
    def __init__(self, api_key: str | None, transport: httpx.BaseTransport | None = None) -> None:
        api_key = (api_key or "").strip()
        if not (api_key.isascii() and api_key.isprintable()):
            raise InputError("the API key holds characters that an HTTP header cannot carry")
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        # The authorities take a megabyte that the garbage collector cannot see, so they load once.
        self._tls = transport is not None or httpx.create_ssl_context()
        # Markers and the key go to the named server only, never to a proxy from the environment.
        own = Bounded(transport or fresh_connections(verify=self._tls))
        self._http = httpx.Client(headers=headers, transport=own)
        self._headers, self._transport = headers, transport

    def asynchronous(self) -> httpx.AsyncClient:
        """The same key and the same rule on proxies. The caller closes it."""
        given = self._transport if isinstance(self._transport, httpx.AsyncBaseTransport) else None
        # A server may close an idle connection just as it is reused, so none is kept.
        fresh = httpx.Limits(max_keepalive_connections=0)
        transport = given or httpx.AsyncHTTPTransport(verify=self._tls, limits=fresh)
        return httpx.AsyncClient(headers=self._headers, transport=transport)

    def close(self) -> None:
        self._http.close()

    def get(self, url: str, key: OtherKey | None = None) -> Any:
        return _document(url, self._send("GET", url, _LOOKUP_TIMEOUT_S, key=key))

    def get_text(self, url: str) -> str:
        return self._send("GET", url, _LOOKUP_TIMEOUT_S).text

    def abandon(self, url: str, model: str, prompt: str, after_s: float, *, stream: bool) -> bool:
        """Ask for one token and hang up. Returns whether that came before any answer."""
        request = {"model": model, "prompt": prompt, "max_tokens": 1, "stream": stream}
        try:
            self._send("POST", f"{url}/v1/completions", after_s, request)
        except NoAnswerError:
            return True
        return False

    def count_tokens(self, url: str, model: str, prompt: str, timeout_s: float) -> int:
        """Ask for one token. Returns the prompt's length, as the server counted it."""
        request = {"model": model, "prompt": prompt, "max_tokens": 1, "temperature": 0}
        route = f"{url}/v1/completions"
        body = _document(route, self._send("POST", route, timeout_s, request))
        with contextlib.suppress(LookupError, TypeError, ValueError):
            if body["choices"]:
                return documents.whole(body["usage"]["prompt_tokens"])
        raise UnavailableError(f"{url} answered without a completion and its usage")

    def _send(
        self, method: str, url: str, timeout_s: float, body: Any = None, key: OtherKey | None = None
    ) -> httpx.Response:
        timeout = httpx.Timeout(timeout_s, connect=_LOOKUP_TIMEOUT_S)
        headers = {"Authorization": f"Bearer {key.value}"} if key and key.value else {}
        try:
            response = self._http.request(method, url, json=body, headers=headers, timeout=timeout)
        except httpx.ReadTimeout:
            # The connection is closed, which makes the engine free what it reserved.
            raise NoAnswerError(f"no answer within {timeout_s:.0f} s") from None
        except httpx.HTTPError as error:
            raise UnavailableError(f"cannot reach {url}: {cause(error)}") from None
        check_status(url, response.status_code, key.name if key else _API_KEY)
        return response


def _document(url: str, response: httpx.Response) -> Any:
    try:
        return documents.parse(response.content)
    except ValueError:
        raise UnavailableError(f"{url} did not answer with JSON") from None
