"""Runs the agent: its background loops and its HTTP server."""

import logging
import os
import socket
import threading
from collections.abc import Callable

import uvicorn

from kvwatch.agent import credentials
from kvwatch.agent.api import create_app
from kvwatch.agent.config import Config, split_address
from kvwatch.agent.service import Agent
from kvwatch.core.errors import InputError
from kvwatch.core.folder import Folder
from kvwatch.survey.client import Client

log = logging.getLogger("kvwatch")

_SPOOL_POLL_S = 0.05
_REPORT_POLL_S = 0.5
_AFTER_ERROR_S = 1.0


def run(config: Config, folder: Folder) -> None:
    """Returns after SIGINT or SIGTERM. Everything is on disk as it happens, so a kill is safe."""
    # The port comes first: a start that cannot succeed must not change the mode.
    listener = _listen(config.listen)
    agent = Agent(config, folder, Client(os.environ.get("KVWATCH_API_KEY")))
    app = create_app(agent, os.environ.get("KVWATCH_PAGERDUTY_WEBHOOK_SECRET"))
    stop = threading.Event()
    for step, pause_s in (
        (agent.look_around, _REPORT_POLL_S),
        (agent.take_findings, _SPOOL_POLL_S),
    ):
        _attempt(step)  # so that the first answer already knows what waited on disk
        threading.Thread(target=_repeat, args=(step, pause_s, stop), daemon=True).start()
    for step in (agent.lookout.step, agent.canary.step):  # these wait for other hosts
        threading.Thread(target=_repeat, args=(step, _REPORT_POLL_S, stop), daemon=True).start()

    log.info("Watching %s in %s mode", folder.root, agent.mode_of().value)
    log.info("The admin token is in %s", credentials.token_path(folder, credentials.ADMIN))
    log.info("Listening on http://%s", config.listen)
    try:
        options = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=2)
        uvicorn.Server(options).run([listener])
    finally:
        stop.set()


def _listen(address: str) -> socket.socket:
    host, port = split_address(address)
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except OSError as error:
        raise InputError(f"cannot listen on {address}: {error.strerror}") from error


def _attempt(step: Callable[[], None]) -> bool:
    try:
        step()
    except Exception:
        log.exception("%s failed and will be tried again", step.__name__)
        return False
    return True


def _repeat(step: Callable[[], None], pause_s: float, stop: threading.Event) -> None:
    while not stop.is_set():
        stop.wait(pause_s if _attempt(step) else _AFTER_ERROR_S)
