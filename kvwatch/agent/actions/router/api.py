"""The worker routes of the SGLang router, and of its successor smg."""

import copy
import errno
import socket
import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import httpx

from kvwatch.agent.actions.base import ActionError
from kvwatch.core import documents, messages
from kvwatch.engines.discovery import MAX_WORKERS
from kvwatch.engines.http import without_rank, worker_url
from kvwatch.engines.transport import cause

_TIMEOUT_S = 5.0
_MAX_ADDRESSES = 64
_NO_LISTENER = (errno.ECONNREFUSED, errno.ENETUNREACH, errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)
# What a router lists of a worker that it also takes when one is added. The rest is live state.
_SPEC = (
    *("model_id", "priority", "cost", "worker_type", "bootstrap_port", "disable_health_check"),
    *("models", "runtime_type", "provider", "health", "http_pool", "resilience", "overload"),
    *("kv_connector", "kv_role", "kv_block_size", "load_monitor_interval_secs"),
)


class NotARouterError(ActionError):
    pass


class NotListeningError(ActionError):
    """The connection was refused, or there is no route to the address."""


@dataclass(frozen=True)
class Listed:
    # Each replica of a router draws its own, and a new one each time that a worker is added.
    id: str
    # The engine's address, as a survey gives it.
    url: str
    # The same as the router gives it. A data-parallel engine is listed for each rank, as URL@rank.
    entry: str
    # The names under which the router sends it requests.
    models: tuple[str, ...]
    # Whether those are all that it serves: they are no mere paths, or it is a provider's API.
    is_named: bool
    is_healthy: bool
    # Only smg gives one. It lists a removed worker as "draining" for 5 s, and sends it nothing.
    status: str | None
    # What `add` needs to put it back.
    spec: dict[str, Any]

    @property
    def is_one_rank(self) -> bool:
        return without_rank(self.entry) != self.entry

    @property
    def is_draining(self) -> bool:
        return self.status == "draining"


class RouterApi:
    def __init__(
        self, url: str, http: httpx.Client, key: str | None, engine_key: str | None
    ) -> None:
        self.url = url
        # The one of its name's addresses that is called. None leaves that to the system.
        self.address: str | None = None
        self._http = http
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._engine_key = engine_key

    def __str__(self) -> str:
        is_named = self.address not in (None, httpx.URL(self.url).host)
        return f"{self.url} at {self.address}" if is_named else self.url

    def each_address(self) -> list["RouterApi"]:
        """Replicas of a router share no workers, so each must be told."""
        host = httpx.URL(self.url).raw_host.decode()
        try:
            found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
        except OSError:
            raise ActionError(f"cannot reach {self.url}: its name does not resolve") from None
        addresses = sorted({str(place[0]) for *_, place in found})
        # A host's own name often has one, which cannot be called without naming an interface.
        addresses = [a for a in addresses if not a.startswith("fe80:")] or addresses
        if len(addresses) > _MAX_ADDRESSES:
            raise ActionError(f"{self.url} has more than the limit of {_MAX_ADDRESSES} addresses")
        apis = [copy.copy(self) for _ in addresses]
        for api, address in zip(apis, addresses, strict=True):
            api.address = address
        return apis

    def workers(self) -> list[Listed]:
        response = self._send("GET", "/workers", (404, 405))
        try:
            workers = documents.parse(response.content)["workers"]
        except (ValueError, LookupError, TypeError):
            workers = None
        if not isinstance(workers, list):
            raise NotARouterError(f"{self} does not list workers as an SGLang router does")
        if len(workers) > MAX_WORKERS:
            raise ActionError(f"{self} lists more than the limit of {MAX_WORKERS} workers")
        try:
            return [_listed(worker) for worker in workers]
        except (LookupError, TypeError, AttributeError):
            raise ActionError(f"{self} lists workers in a form that is not known") from None

    def remove(self, worker_id: str) -> bool:
        """The router only queues it. Returns whether it knew the worker."""
        return self._send("DELETE", f"/workers/{quote(worker_id, safe='')}", (404,)).is_success

    def add(self, spec: dict[str, Any]) -> str | None:
        """The router only queues it. Returns the id that it gives the address."""
        key = {"api_key": self._engine_key} if self._engine_key else {}
        response = self._send("POST", "/workers", (409,), spec | key)
        try:
            return str(documents.parse(response.content)["worker_id"])
        except (ValueError, LookupError, TypeError):
            return None

    def check_access(self) -> None:
        """Asks to remove a worker that does not exist."""
        self.remove(str(uuid.uuid4()))

    def _send(
        self, method: str, path: str, fine: tuple[int, ...], body: Any = None
    ) -> httpx.Response:
        named = httpx.URL(self.url + path)
        try:
            response = self._http.request(
                method,
                named.copy_with(host=self.address or named.host),
                json=body,
                headers=self._headers | {"Host": named.netloc.decode()},
                timeout=_TIMEOUT_S,
                extensions={"sni_hostname": named.raw_host.decode()},
            )
        except httpx.HTTPError as error:
            kind = NotListeningError if _is_refusal(error) else ActionError
            raise kind(f"cannot reach {self}: {cause(error)}") from None
        status = response.status_code
        if not (response.is_success or status in fine):
            advice = ": set switch.router_key" if status in (401, 403) else ""
            raise ActionError(f"{self} answered {status} to {method} /workers{advice}")
        return response


def few(urls: Iterable[str]) -> str:
    """Workers' addresses, short enough for a page."""
    return messages.few(sorted(set(urls)), 4)


def is_from_smg(spec: dict[str, Any]) -> bool:
    return "models" in spec


def _is_refusal(error: BaseException | None) -> bool:
    """httpx has one error for this, a failed TLS handshake and a lack of descriptors."""
    while error and not isinstance(error, OSError):
        error = error.__cause__ or error.__context__
    return isinstance(error, OSError) and error.errno in _NO_LISTENER


def _listed(worker: dict[str, Any]) -> Listed:
    labels = worker.get("metadata") or worker.get("labels") or {}
    spec = {name: worker[name] for name in _SPEC if worker.get(name) is not None}
    names = [labels.get("served_model_name"), worker.get("model_id")]
    for card in worker.get("models") or ():
        names += [card.get("id"), *(card.get("aliases") or ())]
    # A router that could not ask the engine calls its model by the path, or "unknown".
    models = tuple(name for name in names if name and isinstance(name, str) and name != "unknown")
    is_a_path = all(name == labels.get("model_path") or name.startswith("/") for name in models)
    return Listed(
        id=str(worker["id"]),
        url=worker_url(worker["url"]),
        entry=worker["url"],
        models=models,
        is_named=bool(names[0]) or not is_a_path or worker.get("runtime_type") == "external",
        is_healthy=worker.get("is_healthy") is not False,
        status=worker.get("status"),
        spec={"url": without_rank(worker["url"]), **spec, "labels": labels},
    )
