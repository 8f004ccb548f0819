"""Stand-ins for what the switch acts on: a router with worker routes, a webhook and PagerDuty."""

import json

import httpx

from tests.unit.samples import MODEL
from tests.unit.servers import ENGINES, ROUTER, Deployment

HOOK = "http://127.0.0.1:7/secret-path"
BYSTANDER = "http://127.0.0.1:8"


class Site(Deployment):
    """A sound deployment, whose router also serves another model."""

    def __init__(self):
        super().__init__()
        self.limits["prefill"] = self.limits["decode"]
        self.info = {role: {"version": "0.5.23"} for role in ENGINES}
        self.workers = {}
        for role, url in ENGINES.items():
            self.register(url=url, worker_type=role, bootstrap_port=8998, priority=7)
        self.register(url=BYSTANDER, model_id="bystander")
        # Address and path -> the status to answer with instead.
        self.broken = {}
        self.flushed = []
        self.notices = []
        self.ignores_removals = False
        self.ranks = 0

    def register(self, **spec):
        self.workers[f"id-{spec['url'][7:]}"] = {"model_id": MODEL} | spec

    def listed(self):
        return {worker["url"] for worker in self.workers.values()} - {BYSTANDER}

    def handle(self, request):
        base, path = f"http://{request.url.netloc.decode()}", request.url.path
        if base in self.down:
            return super().handle(request)
        if status := self.broken.get(base + path):
            return httpx.Response(status)
        if base + path == HOOK:
            self.notices.append(request)
            return httpx.Response(204)
        if path == "/flush_cache":
            self.flushed.append(base)
            return httpx.Response(200)
        if base == ROUTER and path.startswith("/workers"):
            return self._route(request, path.removeprefix("/workers/"))
        return super().handle(request)

    def _route(self, request, worker_id):
        if request.method == "POST":
            spec = json.loads(request.content)
            self.register(**spec)
            return httpx.Response(202, json={"worker_id": f"id-{spec['url'][7:]}"})
        if request.method == "DELETE":
            # As in router 0.3.2, the id of one rank is accepted and removes nothing.
            if worker_id.partition("@")[0] not in self.workers:
                return httpx.Response(404)
            if not self.ignores_removals:
                self.workers.pop(worker_id, None)
            return httpx.Response(202)
        suffixes = [f"@{rank}" for rank in range(self.ranks)] or [""]
        workers = [
            worker | {"id": key + suffix, "url": worker["url"] + suffix}
            for key, worker in self.workers.items()
            for suffix in suffixes
        ]
        return httpx.Response(200, json={"workers": workers})


class Pages:
    """In place of the call to PagerDuty."""

    def __init__(self):
        self.events = []
        self.open = {}
        # Given, every call raises it.
        self.error = None

    def __call__(self, config, action, key, properties):
        if self.error:
            raise self.error
        self.events.append((action, key))
        if action == "trigger":
            self.open.setdefault(key, properties)
        else:
            self.open.pop(key, None)

    def classes(self):
        return sorted(page["payload"]["class"] for page in self.open.values())

    def titles(self):
        return [page["payload"]["summary"] for page in self.open.values()]
