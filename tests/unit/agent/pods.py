"""Agents on pods of their own, each beside a toy engine. No pod's name resolves from another."""

import contextlib
import itertools
import json
import socket

import httpx

from kvwatch.agent.config.schema import Config
from kvwatch.agent.fleet import etcd_fleet
from kvwatch.agent.fleet.etcd_client import Entry
from kvwatch.agent.fleet.store import StoreError
from kvwatch.agent.inventory import locate
from kvwatch.agent.model.clocks import Clocks
from kvwatch.agent.model.wire import changed
from kvwatch.core import records
from kvwatch.core.folder import Folder
from kvwatch.engines.http import Client
from tests.unit.agent.built import Agent
from tests.unit.agent.node import rank
from tests.unit.canary.toy import DECODE_LIMIT, Toy
from tests.unit.samples import Clock
from tests.unit.servers import ENGINES

OWN_ENGINE = "http://127.0.0.1:30000"
ROUTER = "http://router.test:8000"


class Etcd:
    def __init__(self):
        self.entries, self.log, self.revision = {}, [], 1

    def read(self, prefix):
        return [e for key, e in self.entries.items() if key.startswith(prefix)], self.revision

    def put(self, key, value, lease=None):
        self.revision += 1
        self.entries[key] = Entry(key, value, self.revision, lease)
        self.log.append(self.entries[key])

    def swap(self, key, revision, value, lease=None):
        if is_written := revision == (self.entries[key].revision if key in self.entries else 0):
            self.put(key, value, lease)
        return is_written, self.entries.get(key) or Entry(key, None, self.revision)

    def delete(self, key):
        if self.entries.pop(key, None):
            self.revision += 1
            self.log.append(Entry(key, None, self.revision))

    def grant(self, _):
        self.revision += 1
        return str(self.revision)

    def renew(self, _):
        return True

    def revoke(self, lease):
        for key in [key for key, entry in self.entries.items() if entry.lease == lease]:
            self.delete(key)

    def watch(self, prefix, after):
        yield [e for e in self.log if e.revision > after and e.key.startswith(prefix)]


class Link:
    """One pod's connection to etcd."""

    def __init__(self, etcd):
        self.etcd, self.is_cut = etcd, False

    def close(self):
        pass

    def __getattr__(self, name):
        if self.is_cut:
            raise StoreError("no route")
        return getattr(self.etcd, name)


class Pod:
    def __init__(self, cluster, name, role, hooked, settings):
        self.cluster, self.name, self.role, self.settings = cluster, name, role, settings
        self.address = f"192.0.2.{len(cluster.pods) + 1}"
        self.folder, self.link = Folder(cluster.root / name), Link(cluster.etcd)
        self.toy = Toy(clock=cluster.clock) if role == "unified" else cluster.toy
        self.toy.limits["prefill"] = DECODE_LIMIT
        self.agent, self.hooks, self.run, self.flushes = None, None, 0, 0
        # Whether other pods can reach its engine, and whether its agent tells of its rounds.
        self.is_open, self.tells = True, True
        # The pods whose agents sent its engine a prompt, one for each prompt.
        self.probed_by = []
        self.found, self.version = [], "1.0.1"
        # What the router says of its engine.
        self.is_healthy = True
        self.folder.create()
        if hooked:
            self.hooks = rank(
                self.folder,
                engine=f"{name}:30000",
                node=name,
                role=role,
                pool_tokens=DECODE_LIMIT + 6,
                input_limit=DECODE_LIMIT,
                context_length=704,
                page_size=1,
            )

    @contextlib.contextmanager
    def inside(self):
        self.cluster.current = self
        yield self.agent

    def start(self):
        self.stop()
        clock, transport = self.cluster.clock, httpx.MockTransport(self.cluster.handle)
        fleet = {"endpoints": ["http://127.0.0.1:1"], "lease_s": 3600}
        canary = {"signals": ["timing"]} | self.settings.get("canary", {})
        config = Config(**{"fleet": fleet} | self.settings | {"node": self.name, "canary": canary})
        with self.inside():
            agent = self.agent = Agent(
                config,
                self.folder,
                Client(None, transport),
                transport=transport,
                clocks=Clocks(clock, clock),
            )
        agent.canary.timer = self.toy.timer
        agent.canary._report = agent.canary._overdue.report = self.found.append
        return self

    def stop(self):
        """As in a crash, once the lease has run out."""
        if self.agent:
            self.lose_lease()
            self.agent.close()
        self.agent = None

    def lose_lease(self):
        alive = f"/kvwatch/default/shared/alive/{self.agent.node.id}"
        if entry := self.cluster.etcd.entries.get(alive):
            self.cluster.etcd.revoke(entry.lease)

    def sync(self):
        with self.inside() as agent:
            if not agent.fleet.is_shared:
                return
            agent.follow_fleet()
            member = agent.member.describe()
            agent.fleet.announce(
                member if self.tells else changed(member, canary=None, addresses=())
            )
            agent.fleet.publish()

    def step(self):
        if self.hooks:
            self.hooks.flush()
        with self.inside() as agent:
            agent.reader.inventory.ranks.refresh()
            agent.discovery.refresh()
            if self.tells:
                agent.canary.step()

    def serve(self, request):
        toy_role = "prefill" if self.role == "prefill" else "decode"
        if request.url.path == "/flush_cache":
            self.flushes += 1
            return httpx.Response(200)
        if request.url.path == "/generate":
            self.probed_by.append(self.cluster.current.name)
        url = ENGINES[toy_role] + request.url.path
        answer = self.toy.handle(httpx.Request(request.method, url, content=request.content))
        if request.url.path != "/server_info":
            return answer
        state = {"startup_time": f"{self.name} {self.run}"}
        if self.hooks:
            report = next(self.folder.engines.glob("*.json")).read_bytes()
            state["kvwatch"] = json.dumps(records.decode(report) | {"format": 1})
        mode = "null" if self.role == "unified" else self.role
        own = {"disaggregation_mode": mode, "version": self.version, "internal_states": [state]}
        return httpx.Response(200, json=answer.json() | own)

    def overdue(self):
        return [finding.detail for finding in self.found if finding.kind.value == "blind"]


class Cluster:
    def __init__(self, root, monkeypatch):
        self.root, self.etcd, self.clock = root, Etcd(), Clock(1.8e9)
        self.toy, self.pods, self.current = Toy(clock=self.clock), [], None
        monkeypatch.setattr(socket, "gethostname", lambda: getattr(self.current, "name", "none"))
        monkeypatch.setattr(locate, "own_addresses", lambda _: (self.current.address,))
        monkeypatch.setattr(etcd_fleet, "Etcd", lambda _: self.current.link)

    def add(self, role="unified", *, hooked=False, **settings):
        """With no settings, its agent knows what that of the shipped manifest does."""
        settings = settings or {"engines": [OWN_ENGINE]}
        self.pods.append(Pod(self, f"pod-{len(self.pods)}", role, hooked, settings))
        return self.pods[-1].start()

    def sync(self):
        for pod in itertools.chain(self.pods, self.pods):
            if pod.agent:
                pod.sync()

    def run(self, seconds):
        every = min(seconds, 600)
        for _ in range(seconds // every):
            self.sync()
            for pod in self.pods:
                if pod.agent:
                    pod.step()
            self.clock.now += every
        self.sync()

    def probers(self):
        """For each engine, who has probed it since the last call."""
        found = [set(pod.probed_by) for pod in self.pods]
        for pod in self.pods:
            pod.probed_by.clear()
        return found

    def overdue(self):
        return [detail for pod in self.pods for detail in pod.overdue()]

    def handle(self, request):
        host, engines = request.url.host, [pod for pod in self.pods if pod.role]
        if host == "router.test" and request.url.path == "/workers":
            workers = [
                {"url": f"http://{pod.address}:30000", "is_healthy": pod.is_healthy}
                for pod in engines
            ]
            return httpx.Response(200, json={"workers": workers})
        for pod in engines if request.url.port == 30000 else ():
            is_own = pod is self.current and host in ("127.0.0.1", pod.name, pod.address)
            if is_own or (host == pod.address and pod.is_open):
                return pod.serve(request)
        raise httpx.ConnectError("no such host")
