"""All that users and other releases see of kvwatch, as text. Run it to write the files anew."""

import contextlib
import itertools
import json
import os
import re
import sqlite3
import tempfile
import time
import uuid
from pathlib import Path
from unittest import mock

import typer
from fastapi.testclient import TestClient
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from kvwatch.agent.config import credentials
from kvwatch.agent.config.schema import Config
from kvwatch.agent.status import text
from kvwatch.cli.main import _app
from kvwatch.core.control import Mode
from kvwatch.core.findings import Kind
from kvwatch.core.folder import Folder
from kvwatch.engine_hooks.sglang import targets
from kvwatch.telemetry import tracing
from kvwatch.telemetry.providers import Providers
from tests.unit.agent.fleet import Fleet
from tests.unit.hooks.handoffs import ROW, Nodes, Transfer
from tests.unit.samples import MODEL

HERE = Path(__file__).parent
_NOW = 1_798_000_000.0


def _json(value):
    return json.dumps(value, indent=1, sort_keys=True, default=str) + "\n"


def _command(command):
    flags = {
        " ".join(p.opts + p.secondary_opts): repr((p.required, p.default, p.envvar))
        for p in command.params
    }
    return flags | {name: _command(sub) for name, sub in getattr(command, "commands", {}).items()}


def _without_class_names(schema, classes):
    if isinstance(schema, list):
        return [_without_class_names(item, classes) for item in schema]
    if not isinstance(schema, dict):
        return schema
    own = classes[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else {}
    return {
        key: _without_class_names(value, classes)
        for key, value in (own | schema).items()
        if key not in ("$ref", "$defs", "title", "description")
    }


def _settings():
    schema = Config.model_json_schema()
    return _without_class_names(schema, schema["$defs"])


def _hooks():
    nodes = Nodes(state="mamba")
    Transfer(nodes, 18, cached=4).deliver().final_vote()
    return {
        "targets": {
            name: hook.target if isinstance(hook.target, str) else None
            for name, hook in targets.HOOKS.items()
        },
        "stamped row": nodes.metadata.bootstrap_room[ROW].tolist(),
        "counters": vars(nodes.reporter.counters()),
    }


def _stored(fleet, node):
    with contextlib.closing(sqlite3.connect(node.folder.private / "kvwatch.db")) as database:
        database.text_factory = bytes.decode
        tables = database.execute("SELECT name, type, sql FROM sqlite_master").fetchall()
        rows = {
            name: sorted(map(repr, database.execute(f"SELECT * FROM {name}")))
            for name, kind, _ in tables
            if kind == "table"
        }
    files = {
        str(path.relative_to(node.folder.root)): (
            json.loads(path.read_bytes()) if path.suffix == ".json" else None
        )
        for path in node.folder.root.rglob("*")
    }
    etcd = {key: entry.value.decode() for key, entry in fleet.etcd.entries.items()}
    return {"schema": sorted(map(str, tables)), "rows": rows, "files": files, "etcd": etcd}


def _incident(fleet):
    """A leak on a fleet of three, from the finding to the enable."""
    node, answers, files = fleet.nodes[0], {}, {}
    api = TestClient(node.agent.api(), base_url="http://127.0.0.1:19710")
    token = credentials.token_path(node.folder, credentials.ADMIN).read_text().strip()

    def call(moment, path, **body):
        headers = {"Authorization": f"Bearer {token}"}
        answer = api.post(path, json=body, headers=headers) if body else api.get(path)
        answers[f"{moment} {path}"] = [answer.status_code, answer.json()]
        return answer.json()

    for each in fleet.nodes:
        each.agent.canary.step()
    fleet.run()
    call("1 before", "/v1/status")
    call("1 before", "/v1/silences", reason="racks", seconds=600, problem="blind")
    now = fleet.clock()
    for number in (3, 2, 1):
        fleet.nodes[2].finds(Kind.CHECKSUM_MISMATCH, prompt_key=str(number), time=now - number)
    node.finds(request_id="reader", previous_owner="owner", counts={"pages": 2}, time=now)
    files["spool.json"] = _json([json.loads(p.read_bytes()) for p in node.folder.spool.iterdir()])
    fleet.run(1, 1, 1, 1)
    for path in ("/healthz", f"/readyz/{MODEL}", "/v1/findings?fleet=true", "/v1/report"):
        call("2 leak", path)
    status = call("2 leak", "/v1/status")
    lines = api.get("/metrics").text.splitlines(keepends=True)
    files["metrics.txt"] = "".join(line for line in lines if "kvwatch_" in line)
    files["status-page.txt"] = re.sub(r"(?s)<(style|script)\b.*?</\1>", "", api.get("/").text)
    files["status-tables.json"] = _json([vars(part) for part in text.sections(status)])
    files["stored.json"] = _json(_stored(fleet, node))
    call("3 mended", f"/v1/models/{MODEL}/enable", reason="mended")
    fleet.run(1, 1, 40, 1)
    call("3 mended", "/v1/mode", mode=Mode.BLOCK.value)
    call("3 mended", "/v1/models/other/disable", reason="a report")
    call("3 mended", "/v1/reload", by="me")
    call("3 mended", "/v1/status")
    return files | {
        "answers.json": _json(answers),
        "routes.json": _json(api.get("/openapi.json").json()),
        "pagerduty.json": _json(fleet.pagerduty.triggers),
    }


def _agent(root):
    exporter, providers = InMemorySpanExporter(), Providers({})
    providers.send_traces(exporter)
    try:
        with Fleet(root) as fleet:
            files = _incident(fleet)
    finally:
        providers.close()
        tracing.use(None)
    spans = {f"{s.name}: {' '.join(sorted(s.attributes))}" for s in exporter.get_finished_spans()}
    return files | {"spans.json": _json(sorted(spans))}


def files():
    numbers = itertools.count(1)
    with (
        tempfile.TemporaryDirectory() as root,
        mock.patch.dict(os.environ, KVWATCH_DIR=f"{root}/hooks"),
        mock.patch.object(time, "time", lambda: _NOW),
        mock.patch.object(uuid, "uuid4", lambda: uuid.UUID(int=next(numbers) << 80)),
        mock.patch("socket.gethostname", lambda: "host"),
        mock.patch("random.uniform", lambda least, _most: least),
        mock.patch("os.urandom", bytes),
    ):
        Folder.from_environment().create()
        found = _agent(Path(root)) | {"hooks.json": _json(_hooks())}
    found["commands.json"] = _json(_command(typer.main.get_command(_app(""))))
    found["settings.json"] = _json(_settings())
    return {name: content.replace(root, "ROOT") for name, content in found.items()}


if __name__ == "__main__":
    for name, content in files().items():
        (HERE / name).write_text(content, encoding="utf-8")
