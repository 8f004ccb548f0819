"""The agent's HTTP routes."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, Any

import jinja2
import prometheus_client
from fastapi import Depends, FastAPI, HTTPException, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse

import kvwatch
from kvwatch.agent import requests, status, summary, webhooks
from kvwatch.agent.metrics import AgentCollector
from kvwatch.agent.requests import ModelName
from kvwatch.agent.service import STORAGE_ERRORS, Agent
from kvwatch.core.findings import Kind
from kvwatch.core.text import printable

MAX_PAGE = 1000
_PAGE_POLICY = "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'"


def create_app(agent: Agent, pagerduty_secret: str | None = None) -> FastAPI:
    # The interactive docs would load scripts from another host.
    app = FastAPI(title="kvwatch", version=kvwatch.__version__, docs_url=None, redoc_url=None)
    _handle_errors(app)
    _add_reading_routes(app, agent)
    _add_switch_routes(app, agent)
    app.include_router(webhooks.routes(agent, pagerduty_secret))
    return app


def _handle_errors(app: FastAPI) -> None:
    @app.middleware("http")
    async def limit_size(request: Request, serve: Callable[[Request], Awaitable[Response]]) -> Any:
        if problem := requests.size_problem(request):
            return JSONResponse({"detail": problem[1]}, problem[0])
        return await serve(request)

    @app.exception_handler(RequestValidationError)
    def invalid(_request: Request, error: RequestValidationError) -> Response:
        problem = error.errors()[0]
        detail = f"{problem['loc'][-1]}: {problem['msg'].removeprefix('Value error, ')}"
        return JSONResponse({"detail": printable(detail)}, 422)

    def storage_failed(_request: Request, error: Exception) -> Response:
        return JSONResponse({"detail": f"the agent's storage failed: {error}"}, 507)

    for kind in STORAGE_ERRORS:
        app.add_exception_handler(kind, storage_failed)


def _add_reading_routes(app: FastAPI, agent: Agent) -> None:
    registry = prometheus_client.CollectorRegistry()
    registry.register(AgentCollector(agent))
    template = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    page = jinja2.Template(template, autoescape=True)

    # These two read only memory, and so answer even while the disk hangs.
    @app.get("/healthz")
    async def healthz() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/readyz/{model:path}")
    @app.head("/readyz/{model:path}", include_in_schema=False)
    async def readyz(model: ModelName, port: int | None = None) -> Response:
        if agent.switch.is_disabled(model):
            return JSONResponse({"name": model, "state": "disabled"}, 503)
        held = [
            engine.name
            for engine in agent.vetting.held
            if engine.model == model and (port is None or engine.name.endswith(f":{port}"))
        ]
        if held:
            return JSONResponse({"name": model, "state": "held", "engines": held}, 503)
        return JSONResponse({"name": model, "state": "serving"})

    @app.get("/metrics")
    def metrics() -> Response:
        content = prometheus_client.generate_latest(registry)
        return Response(content, media_type="text/plain; version=0.0.4; charset=utf-8")

    @app.get("/v1/status")
    def get_status() -> dict[str, Any]:
        return status.describe(agent)

    @app.get("/v1/findings")
    def get_findings(
        limit: Annotated[int, Query(ge=1, le=MAX_PAGE)] = 100,
        before: Annotated[int | None, Query(ge=1, lt=2**63)] = None,
        kind: Kind | None = None,
        model: ModelName | None = None,
    ) -> dict[str, Any]:
        found = agent.store.findings(limit + 1, before, kind.value if kind else None, model)
        more = len(found) > limit
        return {"findings": found[:limit], "next": found[limit - 1]["sequence"] if more else None}

    @app.get("/", response_class=HTMLResponse)
    def status_page() -> Response:
        now = status.describe(agent)
        html = page.render(headline=summary.headline(now), sections=summary.sections(now))
        return HTMLResponse(html, headers={"Content-Security-Policy": _PAGE_POLICY})


def _add_switch_routes(app: FastAPI, agent: Agent) -> None:
    def is_admin(request: Request) -> None:
        requests.require(agent.admin_token, request)

    admin = [Depends(is_admin)]

    @app.post("/v1/models/{model:path}/disable", dependencies=admin)
    def disable(model: ModelName, change: requests.Disable) -> dict[str, Any]:
        changed = agent.switch.disable(model, change.by, change.reason)
        return status.describe_model(agent, model) | {"changed": changed}

    @app.post("/v1/models/{model:path}/enable", dependencies=admin)
    def enable(model: ModelName, change: requests.Enable) -> dict[str, Any]:
        if model not in agent.models():
            raise HTTPException(404, f"this agent knows no model {model!r}")
        changed = agent.enable(model, change.by, change.reason, forced=change.force)
        return status.describe_model(agent, model) | {"changed": changed}

    @app.post("/v1/mode", dependencies=admin)
    def set_mode(change: requests.SetMode) -> dict[str, str]:
        agent.set_mode(change.mode, change.by)
        return {"mode": change.mode.value}
