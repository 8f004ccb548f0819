"""Runs the agent: its background loops and its HTTP server."""

import contextlib
import logging
import os
import signal
import socket
import sys
import time
from collections.abc import Callable

import uvicorn

from kvwatch.agent import credentials
from kvwatch.agent.api import create_app
from kvwatch.agent.config import Config
from kvwatch.agent.fleet.shared import SharedFleet
from kvwatch.agent.gpu.watch import GpuWatch
from kvwatch.agent.metrics.collector import AgentCollector
from kvwatch.agent.process import urgency
from kvwatch.agent.process.connections import raise_descriptor_limit
from kvwatch.agent.process.loops import TICK_S, Loop, Step, after
from kvwatch.agent.process.server import Server
from kvwatch.agent.process.spool_watch import SpoolWatch
from kvwatch.agent.process.systemd import Notifier
from kvwatch.agent.service import Agent
from kvwatch.agent.settings.values import revealed, split_address
from kvwatch.agent.storage.store import STORAGE_ERRORS
from kvwatch.core.errors import InputError
from kvwatch.core.folder import Folder
from kvwatch.survey.client import Client
from kvwatch.telemetry import export

log = logging.getLogger("kvwatch")

_RECONNECT_S = 0.2
_PRUNE_EVERY_S = 60.0
_ANNOTATE_EVERY_S = 5.0
_ROOM_EVERY_S = 30.0


def run(read_config: Callable[[], Config], folder: Folder) -> None:
    """Returns after SIGINT or SIGTERM. Everything is on disk as it happens, so a kill is safe."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    config = read_config()
    raise_descriptor_limit()
    # The port comes first: a start that cannot succeed must not change the mode.
    listener = _listen(config.listen)
    agent = Agent(config, folder, Client(revealed(config.api_key)))
    agent.read_config = read_config
    resource = {
        "service.instance.id": agent.node.id,
        "kvwatch.deployment": config.deployment,
        "kvwatch.node": agent.node.name,
    }
    with export.exporting(AgentCollector(agent), resource):
        _serve(agent, listener)


def _serve(agent: Agent, listener: socket.socket) -> None:
    config, folder, app = agent.config, agent.folder, create_app(agent)
    systemd = Notifier(os.environ, lambda: agent.is_working())
    signal.signal(signal.SIGHUP, lambda *_: agent.actions.spawn(lambda: _reload(agent)))
    # uvicorn raises the signal again once it has stopped, which would skip the farewell below.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))

    log.info("Watching %s in %s mode", folder.root, agent.mode_of().value)
    log.info("The admin token is in %s", credentials.token_path(folder, credentials.ADMIN))
    log.info("Listening on %s://%s", "https" if config.tls else "http", config.listen)
    options = uvicorn.Config(
        app,
        log_config=None,
        log_level="warning",
        callback_notify=systemd.beat,
        timeout_notify=systemd.every_s,  # type: ignore[arg-type]
        timeout_graceful_shutdown=2,
        proxy_headers=False,
        ws="none",
        ssl_certfile=config.tls.cert_file if config.tls else None,
        ssl_keyfile=config.tls.key_file if config.tls else None,
    )
    # Beside busy loops, the server would wait for the interpreter at each step of its start.
    server = Server(options, listener, lambda: _start_loops(agent, vital[1:]))
    urgency.tune_interpreter()
    vital = _vital_loops(agent)
    agent.is_working = lambda: not any(loop.is_stuck for loop in vital)
    try:
        server.run()
    finally:
        systemd.stopping()
        if isinstance(agent.fleet, SharedFleet):
            agent.fleet.leave(agent.member())


def _vital_loops(agent: Agent) -> list[Loop]:
    """Those that wait for nothing outside the node. Only the first is running."""
    vital = []
    spool = SpoolWatch(agent.folder.spool, agent.backlog, agent.intake, agent.clocks.steady)
    steps: list[tuple[Step, Step]] = [
        (agent.beat, after(TICK_S)),
        (agent.tend_disk, after(TICK_S)),
        (agent.look_around, after(TICK_S)),
        (spool.latch, lambda: None),
        (spool.store, after(TICK_S, agent.intake.wake)),
        (agent.actions.step, after(TICK_S, agent.actions.wake)),
        (agent.triage.step, after(TICK_S)),
    ]
    # These run once in turn, so that the first answer and the first page know what waited on disk.
    for step, pause in steps:
        loop = Loop(step, pause, agent.clocks.awake)
        loop.attempt()
        vital.append(loop)
        if step == agent.beat:
            loop.start()
    return vital


def _start_loops(agent: Agent, vital: list[Loop]) -> None:
    gpus = GpuWatch(agent.gpus)
    for loop in vital:
        loop.start()

    def send(*, leaks: bool) -> None:
        agent.switch.on_disk()  # a page says that a model is disabled only once it is
        agent.sender.step(leaks=leaks)

    def collect_garbage() -> None:
        if not len(agent.backlog):
            urgency.collect_garbage_if_due()

    wakes = agent.outbox.wakes
    waiting_for_others: list[tuple[Step, Step]] = [
        (lambda: send(leaks=True), after(TICK_S, wakes[True])),
        (lambda: send(leaks=False), after(TICK_S, wakes[False])),
        (agent.lookout.step, after(TICK_S)),
        (agent.run_canary, after(2 * TICK_S)),
        (agent.prune, after(_PRUNE_EVERY_S)),
        (collect_garbage, after(_PRUNE_EVERY_S)),
        (agent.annotator.step, after(_ANNOTATE_EVERY_S)),
        (gpus.follow, gpus.pause),
    ]
    if isinstance(fleet := agent.fleet, SharedFleet):
        fleet.takes_in_batches = True
        waiting_for_others += [
            (fleet.take_heard, after(TICK_S, fleet.has_heard)),
            (fleet.follow, lambda: time.sleep(_RECONNECT_S if fleet.problem else 0)),
            (fleet.publish, after(TICK_S, fleet.wake)),
            (lambda: fleet.announce(agent.member()), after(TICK_S)),
            (fleet.check_room, lambda: time.sleep(TICK_S if fleet.problem else _ROOM_EVERY_S)),
        ]
    for work, wait in waiting_for_others:
        Loop(work, wait, agent.clocks.awake).start()


def _reload(agent: Agent) -> None:
    with contextlib.suppress(InputError, *STORAGE_ERRORS):  # it is logged, and shown in the status
        agent.reload()


def _listen(address: str) -> socket.socket:
    host, port = split_address(address)
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
        # Connections inherit it. Without it, each answer on a kept one waits 40 ms for an ack.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return listener
    except OSError as error:
        raise InputError(f"cannot listen on {address}: {error.strerror}") from error
