"""An agent process with a config file, as a test works it."""

import json
import sys
from urllib.parse import quote

import httpx
import yaml

from kvwatch.agent.config import credentials
from kvwatch.core import records
from kvwatch.core.control import Control
from kvwatch.core.findings import Kind
from kvwatch.core.folder import Folder, write_atomically
from kvwatch.lab.agents import LabAgent
from kvwatch.lab.process import wait_until
from tests.unit.samples import finding

PATIENCE_S = 60


def eventually(condition, what):
    wait_until(condition, what, PATIENCE_S)


class Node(LabAgent):
    def __init__(self, parent, name, python=sys.executable, env=None, probes=False, **settings):
        self.name = name
        self.folder = Folder(parent / name)
        self.config_file = parent / f"{name}.yaml"
        self._settings = {"node": name}
        self.configure(**settings)
        self.http = httpx.Client(trust_env=False, verify=False, timeout=PATIENCE_S)
        options = ("--config", str(self.config_file), *(() if probes else ("--no-canary",)))
        super().__init__(self.folder.root, *options, python=python, env=env)

    def configure(self, **settings):
        """It counts from the next start or reload."""
        self._settings |= settings
        self.config_file.write_text(yaml.safe_dump(self._settings))

    def bearer(self, name=credentials.ADMIN):
        token = credentials.token_path(self.folder, name).read_text().strip()
        return {"Authorization": f"Bearer {token}"}

    def post(self, path, **body):
        return self.http.post(self.url + path, json=body, headers=self.bearer())

    def disable(self, model):
        return self.post(f"/v1/models/{quote(model, safe='')}/disable", reason="a test")

    def enable(self, model):
        """Forced, because no engine is there to check."""
        return self.post(f"/v1/models/{quote(model, safe='')}/enable", reason="mended", force=True)

    def find(self, model, kind=Kind.UNWRITTEN_PAGES, into=None, **changes):
        """Leave a finding in the spool, as the hooks do."""
        found = finding(kind, model=model, node=self.name, **changes)
        self.folder.create()
        path = (into or self.folder.spool) / f"{int(found.time * 1e6):020d}-{found.id}.json"
        write_atomically(path, records.encode(found), durable=False)
        return found

    def refuses(self, model):
        """By the file that engines obey."""
        return Control.decode(self.folder.control.read_bytes()).disables(model)

    def latches(self):
        return set(Control.decode(self.folder.control.read_bytes()).latches)

    def all_findings(self):
        page = self.get("/v1/findings?limit=1000").json()
        yield from page["findings"]
        while page["next"]:
            page = self.get(f"/v1/findings?limit=1000&before={page['next']}").json()
            yield from page["findings"]

    def actions(self, model):
        return {job["action"]: job["state"] for job in self.model(model)["actions"]}

    def model(self, name):
        return next((model for model in self.status()["models"] if model["name"] == name), None)

    def is_connected(self):
        fleet = self.status()["fleet"]
        return fleet["connected"] and fleet["joined"]

    def json(self, *arguments):
        return json.loads(self.command(*arguments, "--json"))


def start_all(stack, *nodes):
    for node in nodes:
        node.launch()
        stack.push(node)
    for node in nodes:
        node.wait_until_up()
    return nodes
