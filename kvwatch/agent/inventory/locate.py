"""Finds and reads engines that no router lists: other nodes', and those known from hooks alone.

An agent may know its engine only by a loopback address, and a pod's name resolves only inside it.
So each agent tells its node's addresses. Each is tried at the engine's port, and counts only if the
engine that answers there is the one that was meant.
"""

import contextlib
import dataclasses
import functools
import ipaddress
import itertools
import socket
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import httpx

from kvwatch.agent.config.schema import Config
from kvwatch.agent.inventory.ranks import STOPPED
from kvwatch.agent.model.members import EngineHere, Member
from kvwatch.core.messages import InputError
from kvwatch.engines import discovery
from kvwatch.engines.http import Client, base_url, is_loopback
from kvwatch.engines.model import DECODE, PREFILL, Engine

NOT_FOUND = (
    "it can be read at none of its node's addresses; name it in `engines`, and set KVWATCH_API_KEY"
    " if it needs a key"
)
_MOST_ADDRESSES = 4
_LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Sought:
    engine: EngineHere
    # Where it may be, the likeliest first.
    urls: tuple[str, ...]

    @classmethod
    def on(cls, host: str, addresses: tuple[str, ...], engine: EngineHere) -> "Sought":
        """`host` and `addresses` are those of the node whose agent told of it."""
        is_here = host == socket.gethostname()
        return cls(engine, _candidates(engine.name, engine.url, host, addresses, is_here))


class Known:
    """Engines that have been read, for looking up one that an agent told of."""

    def __init__(self, engines: Iterable[Engine]) -> None:
        self._engines = {(e.model, name): e for e in engines for name in (e.name, e.instance)}

    def get(self, sought: Sought) -> Engine | None:
        """Hooks give an engine the same name at any address. Without them its instance tells."""
        told, engines = sought.engine, self._engines
        by_instance = engines.get((told.model, told.instance)) if told.instance else None
        return by_instance or engines.get((told.model, told.name))


def own_addresses(config: Config) -> tuple[str, ...]:
    """Where other nodes may reach this one. It can wait for a name server, and sends no packet."""
    found = []
    for endpoint in map(httpx.URL, config.fleet.servers[:1] if config.fleet else ()):
        # The address that leads to the store is on a network that the fleet shares.
        with contextlib.suppress(OSError, UnicodeError):
            (family, *_, address), *_ = socket.getaddrinfo(endpoint.host, endpoint.port or 443)
            with socket.socket(family, socket.SOCK_DGRAM) as route:
                route.connect(address)
                found.append(route.getsockname()[0])
    with contextlib.suppress(OSError, UnicodeError):
        found += [str(entry[4][0]) for entry in socket.getaddrinfo(socket.gethostname(), None)]
    addresses = map(ipaddress.ip_address, dict.fromkeys(found))
    usable = (str(a) for a in addresses if not (a.is_loopback or a.is_link_local))
    return tuple(itertools.islice(usable, _MOST_ADDRESSES))


def locate(client: Client, sought: Iterable[Sought]) -> dict[Sought, Engine]:
    """Those that answered, each under the name that its own node gives it."""
    wanted, found = list(sought), dict[Sought, Engine]()
    for attempt in range(max((len(each.urls) for each in wanted), default=0)):
        left = [each for each in wanted if each not in found and attempt < len(each.urls)]
        answered = Known(
            discovery.survey(client, None, [each.urls[attempt] for each in left]).engines
        )
        for each in left:
            if engine := answered.get(each):
                found[each] = dataclasses.replace(engine, name=each.engine.name)
    return found


def facing_outward(client: Client, config: Config, engines: Sequence[Engine]) -> list[Engine]:
    """Decode is told where prefill is, and on another node a loopback address would mislead it."""
    reached = [engine for engine in engines if engine.direct]
    remote = {e.model for e in reached if e.role == DECODE and not _is_on_loopback(e.source)}
    inward = [
        e for e in reached if e.role == PREFILL and e.model in remote and _is_on_loopback(e.source)
    ]
    addresses, sought = own_addresses(config) if inward else (), []
    for e in inward:
        told = EngineHere(
            name=e.name, model=e.model, role=e.role, state="", url=e.source, instance=e.instance
        )
        sought.append(
            Sought(told, tuple(filter(None, (_at(a, e.name, e.source) for a in addresses))))
        )
    moved = {each.engine.url: engine for each, engine in locate(client, sought).items()}
    return [moved.get(engine.source, engine) for engine in engines]


def told_by(member: Member) -> list[Sought]:
    """Its engines that have not shut down, and have an HTTP server of their own."""
    return [
        Sought.on(member.host, member.addresses, engine)
        for engine in member.engines
        if engine.state != STOPPED and engine.has_server
    ]


@functools.lru_cache(maxsize=8192)
def _candidates(
    name: str, url: str | None, host: str, addresses: tuple[str, ...], is_here: bool
) -> tuple[str, ...]:
    """Cached, as it is asked of every engine of the fleet each second."""
    named, hosts = name.rpartition(":")[0], list(addresses[:_MOST_ADDRESSES])
    if not (is_here and named == host):
        hosts.append(named)
    urls = [_at(each, name, url) for each in ([_LOOPBACK, *hosts] if is_here else hosts)]
    if url and (is_here or not _is_on_loopback(url)):
        urls.insert(0, url)
    return tuple(dict.fromkeys(filter(None, urls)))


def _is_on_loopback(url: str) -> bool:
    with contextlib.suppress(httpx.InvalidURL):
        host = httpx.URL(url).host
        return is_loopback(host) or host in ("0.0.0.0", "::")
    return False


def _at(host: str, name: str, url: str | None) -> str | None:
    """The engine's address, with another host in it."""
    try:
        known = httpx.URL(url or f"http://{_LOOPBACK}:{name.rpartition(':')[2]}")
        return base_url(str(known.copy_with(host=host)))
    except (InputError, httpx.InvalidURL):
        return None
