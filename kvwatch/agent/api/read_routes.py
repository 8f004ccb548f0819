"""The routes that change nothing."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Query, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import HTMLResponse, JSONResponse, PlainTextResponse

from kvwatch.agent.actions.load_balancer import ReadinessChecks
from kvwatch.agent.api import bulk
from kvwatch.agent.api.auth import Auth
from kvwatch.agent.api.schemas import ModelName
from kvwatch.agent.checks.preflight import PreflightMonitor
from kvwatch.agent.model import problems
from kvwatch.agent.status import document
from kvwatch.agent.status.document import DISABLED, SERVING, UNKNOWN
from kvwatch.agent.status.findings import FindingLists
from kvwatch.agent.status.incident_report import MAX_REPORTED_FINDINGS, IncidentReports
from kvwatch.agent.status.metrics.collector import AgentCollector, pieces
from kvwatch.agent.status.reader import StatusReader
from kvwatch.agent.status.web.render import StatusPage
from kvwatch.agent.storage.database import Filter
from kvwatch.agent.switch.switch import Switch
from kvwatch.core.findings import Kind

MAX_LISTED = 1000
# Each has a thread of its own, as it waits for the other nodes.
MAX_FLEET_READS = 4
_Number = Annotated[int | None, Query(ge=1, lt=2**63)]


def open_routes(
    switch: Switch,
    preflight: PreflightMonitor,
    readiness: ReadinessChecks,
    collector: AgentCollector,
) -> APIRouter:
    # Scrapes have turns of their own, as they must tell of a disk on which other reads hang.
    router, turns = APIRouter(), bulk.Turns()
    # Anyone may ask for them, and a thread for each caller would compete with a latch.
    runbooks = {p.stem: p.read_text(encoding="utf-8") for p in problems.RUNBOOKS.glob("*.md")}

    # These two read only memory, and so answer even while the disk hangs.
    @router.get("/healthz")
    async def healthz() -> dict[str, str]:
        return {"status": "ok"}

    @router.get("/readyz/{model:path}")
    @router.head("/readyz/{model:path}", include_in_schema=False)
    async def readyz(model: ModelName, port: int | None = None) -> Response:
        control = switch.control
        state = DISABLED if model in control.latches else UNKNOWN if control.refuse_all else SERVING
        readiness.note(model, is_ready=state == SERVING)
        if state != SERVING:
            return JSONResponse({"name": model, "state": state}, 503)
        held = [
            engine.name
            for engine in preflight.held
            if engine.model == model and (port is None or engine.name.endswith(f":{port}"))
        ]
        if held:
            return JSONResponse({"name": model, "state": "held", "engines": held}, 503)
        return JSONResponse({"name": model, "state": state})

    @router.get("/metrics")
    async def metrics() -> Response:
        content = await turns.shared("metrics", lambda: pieces(collector))
        return bulk.Pieces(content, "text/plain; version=0.0.4; charset=utf-8")

    @router.get("/runbooks/{name}", response_class=PlainTextResponse)
    async def runbook(name: str) -> str:
        if name not in runbooks:
            raise HTTPException(404, f"the runbooks are {', '.join(sorted(runbooks))}")
        return runbooks[name]

    return router


def guarded_routes(
    auth: Auth,
    reader: StatusReader,
    page: StatusPage,
    lists: FindingLists,
    reports: IncidentReports,
) -> APIRouter:
    router = APIRouter(dependencies=[Depends(auth.reader)])
    places, turns = threading.Semaphore(MAX_FLEET_READS), bulk.Turns()

    @contextlib.contextmanager
    def one_of_few() -> Iterator[None]:
        if not places.acquire(blocking=False):
            why = f"{MAX_FLEET_READS} reads of the whole fleet are already running"
            raise HTTPException(429, why, {"Retry-After": "1"})
        try:
            yield
        finally:
            places.release()

    @router.get("/v1/status", response_model=dict[str, Any])
    async def get_status() -> Response:
        content = await turns.shared(
            "status", lambda: bulk.json_pieces(document.describe(*reader.in_full()))
        )
        return bulk.Pieces(content, bulk.JSON)

    @router.get("/v1/findings", response_model=dict[str, Any])
    async def get_findings(
        limit: Annotated[int, Query(ge=1, le=MAX_LISTED)] = 100,
        before: _Number = None,
        until: Annotated[float | None, Query(allow_inf_nan=False)] = None,
        kind: Kind | None = None,
        model: ModelName | None = None,
        fleet: bool = False,
    ) -> Response:
        name = kind.value if kind else None

        def of_the_fleet() -> list[bytes]:
            found = lists.findings(limit, kind=name, model=model, until=until)
            return list(bulk.json_pieces(found))

        def own() -> Iterator[bytes]:
            found = lists.own_findings(limit + 1, before, Filter(name, model, until=until))
            last = found[limit - 1]["sequence"] if len(found) > limit else None
            return bulk.json_pieces({"findings": found[:limit], "next": last})

        if not (fleet and lists.fleet.is_shared):
            content = await turns.shared((limit, before, name, model, until), own)
            return bulk.Pieces(content, bulk.JSON)
        if before:
            raise HTTPException(422, "before: it counts one agent's findings; use until")
        with one_of_few():
            return bulk.Pieces(await run_in_threadpool(of_the_fleet), bulk.JSON)

    @router.get("/v1/report", response_model=dict[str, Any])
    def get_report(
        model: ModelName | None = None,
        incident: _Number = None,
        findings: Annotated[int, Query(ge=0, le=MAX_REPORTED_FINDINGS)] = MAX_REPORTED_FINDINGS,
    ) -> Response:
        with contextlib.ExitStack() as held:
            held.enter_context(one_of_few())
            report = held.enter_context(reports.streamed(model, incident, findings))
            return bulk.Pieces(bulk.json_pieces(report), bulk.JSON, done=held.pop_all().close)

    @router.get("/", response_class=HTMLResponse)
    async def status_page() -> Response:
        content = await turns.shared("page", lambda: [page.render().encode()])
        return bulk.Pieces(content, "text/html", page.headers)

    return router
