"""Checks the addresses that people type, and that routers list."""

import ipaddress
import re

import httpx

from kvwatch.core.errors import InputError
from kvwatch.core.text import printable

_NOT_AN_ADDRESS = "is not an address such as http://127.0.0.1:8000"
_NO_CREDENTIALS = "a URL must not hold credentials; set KVWATCH_API_KEY instead"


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
