"""Which engines serve, as far as this agent knows, and which of them it can probe."""

import contextlib
import socket
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import httpx

from kvwatch.agent.config.schema import Config, LiveConfig
from kvwatch.agent.fleet.base import Fleet
from kvwatch.agent.inventory import locate
from kvwatch.agent.inventory.discovery import Discovery
from kvwatch.agent.inventory.locate import Known, Sought
from kvwatch.agent.inventory.ranks import STOPPED, Ranks
from kvwatch.agent.model.members import LEFT, LIVE, LOST, EngineHere, Peer
from kvwatch.agent.model.node import UNKNOWN_MODEL
from kvwatch.agent.switch.switch import Switch
from kvwatch.canary import catalogue
from kvwatch.canary.lanes import Lane
from kvwatch.core.folder import Folder
from kvwatch.core.messages import InputError, KvwatchError
from kvwatch.engines import hook_files
from kvwatch.engines.http import Client, is_loopback
from kvwatch.engines.model import UNIFIED, Engine

_LOOK_EVERY_S = 60.0
_NO_LANE = "no agent has a lane through it; it needs a router, or a node of the other role"
_NO_REPORT = "no_report"


@dataclass(frozen=True)
class Serving:
    """What must be probed, or else be reported overdue."""

    model: str
    # It survives the engine's restarts.
    label: str
    # A round counts if it was of a target with one of these names.
    names: frozenset[str]
    # Why it gets no rounds, if no agent has taken it on.
    why: str
    # It may be behind an endpoint, which is then the only way to probe it.
    is_hidden: bool = False
    # Its own agent is there to report it.
    is_looked_after: bool = False
    # Nobody asked for it to be probed, so it is due only once that has proved possible.
    is_optional: bool = False


def names_of(engine: Engine) -> tuple[str, ...]:
    """Without hooks, an engine's name depends on the address that it is read at."""
    return (engine.instance, engine.name) if engine.reports else (engine.instance,)


def endpoint_name(url: str) -> str:
    """Each node may have a router of its own at the same loopback address."""
    return f"{socket.gethostname()} {url}" if is_loopback(httpx.URL(url).host) else url


@dataclass
class Targets:
    """`look` and `refresh` call the engines. Nothing else waits for anything."""

    settings: LiveConfig
    folder: Folder
    client: Client
    discovery: Discovery
    ranks: Ranks
    switch: Switch
    fleet: Fleet
    clock: Callable[[], float]

    def __post_init__(self) -> None:
        # This node's, for other agents.
        self.addresses: tuple[str, ...] = ()
        # An endpoint's models, where its engines cannot be read.
        self.listed: list[str] = []
        self._located: dict[Sought, Engine] = {}
        # Instance -> a prefill node of this host, at an address that other hosts can reach.
        self._outward: dict[str, Engine] = {}
        # Address -> the engine that last answered there.
        self._last_at: dict[str, Engine] = {}
        # The instances of those that have said that they shut down, which `Ranks` soon forgets.
        self._shut_down: set[str] = set()
        self._why_unlisted: str | None = None
        self._looked: tuple[object, float] = (None, float("-inf"))

    @property
    def config(self) -> Config:
        return self.settings.current

    def look(self) -> None:
        """Does its work once a minute, and when there is something new to look for."""
        config, survey, now = self.config, self.discovery.survey, self.clock()
        sought = self._sought() if config.canary.enabled and config.canary.direct else []
        cue = (sought, [engine.instance for engine in survey.engines])
        if cue == self._looked[0] and now - self._looked[1] < _LOOK_EVERY_S:
            return
        self._looked = (cue, now)
        if self.fleet.is_shared:
            self.addresses = locate.own_addresses(config)
        if not config.canary.enabled:
            return
        self._last_at = {url: e for url, e in self._last_at.items() if url in survey.unreadable}
        self._last_at |= {engine.source: engine for engine in survey.engines}
        self._locate(sought)
        self._list_models()

    def refresh(self) -> None:
        """Reads the limits afresh: stale ones could make a mended engine look anomalous."""
        self.discovery.refresh()
        self._locate(list(self._located))

    def models(self) -> set[str]:
        engines = (*self.discovery.survey.engines, *self._located.values())
        return {*(engine.model for engine in engines), *self.listed}

    def is_out(self, model: str) -> bool:
        return self.switch.state.model(model).is_out_everywhere

    def is_removed(self, model: str) -> bool:
        """Whether this node's own engines of it are out."""
        return self.switch.is_disabled(model)

    def still_serves(self, model: str, lane: Lane) -> bool:
        return not self.is_out(model) and all(self._serves(node.engine) for node in lane.nodes)

    def engines(self) -> list[Engine]:
        """Those that serve."""
        # A dead rank's limits could make a sound engine look faulty. Its file's time says so from
        # the agent's start, and its silence whatever the clock does.
        heard = {(report.facts.engine, report.facts.rank) for report in self.ranks.live()}
        fresh = [
            r for r in hook_files.running(self.folder) if (r.facts.engine, r.facts.rank) in heard
        ]
        read = [self._outward.get(engine.instance, engine) for engine in self._read()]
        return [e for e in hook_files.merge(read, fresh) if _has_server(e) and self._serves(e)]

    def serving(self) -> list[Serving]:
        survey, is_direct = self.discovery.survey, self.config.canary.direct
        router, listed = self.config.router, {engine.model for engine in survey.engines}
        engines = [e for e in hook_files.merge(self._read(), self.ranks.live()) if _has_server(e)]
        found = [
            Serving(
                e.model,
                e.name,
                frozenset(names_of(e)),
                _NO_LANE if e.direct or not is_direct else locate.NOT_FOUND,
                is_hidden=not is_direct or e.model not in listed,
                is_optional=not (router or self.config.engines or self.fleet.is_shared),
            )
            for e in engines
            if self._serves(e)
        ]
        seen = Known(engines)
        for peer, each in self._told():
            told = each.engine
            # Such an engine cannot be told from those that the router lists.
            is_nameless = told.state == _NO_REPORT and not told.instance and router
            # An agent that was stopped has most likely gone with its engine.
            # So has a lost one, if the fleet's router lists only other engines of the model.
            is_gone = peer.state == LEFT or (
                peer.state == LOST and told.model in listed and self._router_is_shared()
            )
            if not (is_nameless or is_gone or seen.get(each)):
                found.append(
                    Serving(
                        told.model,
                        told.name,
                        frozenset(filter(None, [told.name, told.instance])),
                        locate.NOT_FOUND,
                        is_hidden=not is_direct or told.model not in listed,
                        is_looked_after=_looks_after_its_own(peer),
                    )
                )
        if router:
            names = frozenset([endpoint_name(router)])
            found += [Serving(m, router, names, _NO_LANE) for m in self.listed if not self._off(m)]
            if self._why_unlisted and not self.listed:
                found.append(Serving(UNKNOWN_MODEL, router, names, self._why_unlisted))
        known = {(each.model, each.label) for each in found}
        return found + [s for s in self._unreadable() if (s.model, s.label) not in known]

    def _unreadable(self) -> Iterator[Serving]:
        config, survey = self.config, self.discovery.survey
        members = [peer.member for peer in self.fleet.peers() if _looks_after_its_own(peer)]
        looked_after = {host for member in members for host in (member.host, *member.addresses)}
        stopped = {rank.report.facts.engine for rank in self.ranks.all() if rank.state == STOPPED}
        self._shut_down = {
            engine.instance
            for engine in list(self._last_at.values())
            if engine.name in stopped or engine.instance in self._shut_down
        }
        for url, why in survey.unreadable.items():
            if url in survey.unrouted:
                continue
            if last := self._last_at.get(url):
                if self._serves(last) and last.instance not in self._shut_down:
                    is_hidden = all(engine.model != last.model for engine in survey.engines)
                    yield Serving(last.model, last.name, frozenset(names_of(last)), why, is_hidden)
            elif url != config.router and not self.listed:
                # A named engine that has never taken a connection may still be loading.
                is_up = url not in config.engines or not why.startswith("cannot reach")
                with contextlib.suppress(httpx.InvalidURL):
                    if is_up and httpx.URL(url).host not in looked_after:
                        yield Serving(UNKNOWN_MODEL, url, frozenset(), why)

    def _read(self) -> list[Engine]:
        surveyed = self.discovery.survey.engines
        known = Known(surveyed)
        more = [engine for each, engine in self._located.items() if not known.get(each)]
        return [*surveyed, *{engine.instance: engine for engine in more}.values()]

    def _told(self) -> list[tuple[Peer, Sought]]:
        """Other nodes' engines that serve, but for those of nodes whose canary is off."""
        return [
            (peer, each)
            for peer in self.fleet.peers()
            if not peer.member.canary or peer.member.canary.enabled
            for each in locate.told_by(peer.member)
            if each.engine.state in (LIVE, _NO_REPORT)
            and not self._is_held_out(each.engine.model, each.engine.name, peer.member.id)
        ]

    def _sought(self) -> list[Sought]:
        here, surveyed = socket.gethostname(), Known(self.discovery.survey.engines)
        sought = [
            Sought.on(
                here,
                self.addresses,
                EngineHere(name=f.engine, model=f.model, role=f.role, state=LIVE, url=None),
            )
            for f in (report.facts for report in self.ranks.live())
            if f.rank == 0
        ]
        # An ordinary server needs no partner, so it is left to its own agent while that is there.
        sought += [
            each
            for peer, each in self._told()
            if not (each.engine.role == UNIFIED and _looks_after_its_own(peer))
        ]
        # One that has outlived its agent is probed for as long as it answers.
        named = {engine.name for peer in self.fleet.peers() for engine in peer.member.engines}
        named |= {rank.report.facts.engine for rank in self.ranks.all()}
        sought += [each for each in self._located if each.engine.name not in named]
        return [each for each in dict.fromkeys(sought) if not surveyed.get(each)]

    def _locate(self, sought: list[Sought]) -> None:
        self._located = locate.locate(self.client, sought)
        read = self._read()
        turned = locate.facing_outward(self.client, self.config, read)
        self._outward = {e.instance: e for was, e in zip(read, turned, strict=True) if e is not was}

    def _list_models(self) -> None:
        router, wanted = self.config.router, self.config.canary.models
        self._why_unlisted = None
        if not router or self.discovery.survey.engines:
            self.listed = []
            return
        try:
            self.listed = wanted or list(catalogue.listed(self.client, router))
        except InputError as error:
            self._why_unlisted = str(error)
        except KvwatchError:
            pass  # what it listed before goes on being due

    def _router_is_shared(self) -> bool:
        router = self.config.router
        return router is not None and not is_loopback(httpx.URL(router).host)

    def _off(self, model: str) -> bool:
        return self.is_out(model) or self.is_removed(model)

    def _serves(self, engine: Engine) -> bool:
        if self._is_held_out(engine.model, engine.name):
            return False
        if not self.is_removed(engine.model):
            return True
        own = {rank.report.facts.engine for rank in self.ranks.all()}
        return not (engine.name in own or engine.is_local)

    def _is_held_out(self, model: str, name: str, node_id: str | None = None) -> bool:
        return any(
            trip.scope == "model" or name in trip.engines or trip.node_id == node_id
            for trip in self.switch.state.model(model).trips.values()
        )


def _looks_after_its_own(peer: Peer) -> bool:
    return peer.state == LIVE and peer.member.canary is not None


def _has_server(engine: Engine) -> bool:
    """An engine that spans nodes is probed through its first rank."""
    return bool(engine.direct) or any(report.facts.rank == 0 for report in engine.reports)
