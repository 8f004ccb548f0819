"""Puts the routes together, and turns errors into answers."""

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

import kvwatch
from kvwatch.agent.api import access, changing, reading, webhooks
from kvwatch.agent.comeback import RefusalError
from kvwatch.agent.fleet.etcd import EtcdError
from kvwatch.agent.service import Agent
from kvwatch.agent.storage.store import STORAGE_ERRORS
from kvwatch.agent.views.incident_report import NothingToReportError
from kvwatch.core.errors import InputError
from kvwatch.core.text import printable

# Error -> its status, and what its text follows.
_ANSWERS: dict[type[Exception], tuple[int, str]] = {
    NothingToReportError: (404, ""),
    RefusalError: (409, ""),
    InputError: (422, ""),
    EtcdError: (503, "etcd did not confirm the change, so see `kvwatch status`: "),
    **dict.fromkeys(STORAGE_ERRORS, (507, "the agent's storage failed: ")),
}


def create_app(agent: Agent) -> FastAPI:
    # The interactive docs would load scripts from another host.
    app = FastAPI(title="kvwatch", version=kvwatch.__version__, docs_url=None, redoc_url=None)
    guard = access.Access(agent)
    for module in (reading, changing, webhooks):
        app.include_router(module.routes(agent, guard))
    app.add_middleware(_screened)

    @app.exception_handler(RequestValidationError)
    def invalid(_request: Request, error: RequestValidationError) -> Response:
        problem = error.errors()[0]
        detail = f"{problem['loc'][-1]}: {problem['msg'].removeprefix('Value error, ')}"
        return JSONResponse({"detail": printable(detail, 500)}, 422)

    def answer(_request: Request, error: Exception) -> Response:
        status, lead = next(found for kind, found in _ANSWERS.items() if isinstance(error, kind))
        return JSONResponse({"detail": printable(f"{lead}{error}", 4000)}, status)

    for kind in _ANSWERS:
        app.add_exception_handler(kind, answer)
    return app


def _screened(app: ASGIApp) -> ASGIApp:
    """FastAPI's own kind of middleware would pass each answer through a task and a queue."""

    async def screen(scope: Scope, receive: Receive, send: Send) -> None:
        refusal = access.refusal(Request(scope)) if scope["type"] == "http" else None
        serve = JSONResponse({"detail": refusal[1]}, refusal[0]) if refusal else app
        await serve(scope, receive, send)

    return screen
