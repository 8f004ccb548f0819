"""All that the API, the page, the commands and the metrics show."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kvwatch.agent.actions.holdouts import Holdout
from kvwatch.agent.actions.jobs import Job
from kvwatch.agent.alerting.outbox import Delivery
from kvwatch.agent.checks.canary.scheduler import Finished, Tally
from kvwatch.agent.config.schema import Config
from kvwatch.agent.inventory.ranks import RankStatus
from kvwatch.agent.inventory.watched import Watched
from kvwatch.agent.model.members import Peer
from kvwatch.agent.model.node import Node
from kvwatch.agent.model.problems import Alert
from kvwatch.agent.model.state import ModelState, Silence
from kvwatch.agent.status.conditions import Condition
from kvwatch.core.control import Latch
from kvwatch.core.gpus import GpuHealth
from kvwatch.core.modes import Mode
from kvwatch.core.reports import EngineReport
from kvwatch.engines.model import Engine
from kvwatch.engines.protection import Protection
from kvwatch.preflight.results import Result


@dataclass(frozen=True, kw_only=True)
class ModelSnapshot:
    name: str
    state: ModelState
    latch: Latch | None
    is_refused: bool
    is_published: bool
    condition: Condition
    summary: str
    protection: Protection
    mode: Mode
    # The classes of its open incidents that call for an alert, on any node.
    problems: list[str]
    engines: list[Watched]
    has_engines: bool
    live_ranks: list[EngineReport]
    held_engines: list[str]
    holdouts: list[Holdout]
    confirmed_nodes: list[str]
    unconfirmed_nodes: list[str]
    jobs: list[Job]
    enabling: str | None
    canary: Finished | None
    canary_node: str | None


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """It comes from memory alone, so that a scrape can tell of a disk on which reads hang."""

    config: Config
    node: Node
    mode: Mode
    models: list[ModelSnapshot]
    ranks: list[RankStatus]
    # Those that answer over HTTP and have no hooks reporting here, and those that do not answer.
    unreported: list[Engine]
    unreadable: dict[str, str]
    checked: list[Engine]
    preflight: list[Result]
    gpus: list[GpuHealth]
    gpu_problem: str | None
    canary: Tally
    findings: Mapping[str, int]
    # None without a fleet.
    peers: list[Peer] | None
    fleet_problem: str | None
    has_joined: bool
    refuses_all: bool
    alerts: list[Alert]
    # Each with its time on the wall clock, its age, and why it has not gone out.
    unsent: list[tuple[Delivery, float, float, str | None]]
    attempts: Mapping[str, int]
    silences: dict[str, Silence]
    storage_problem: str | None
    reload_problem: str | None
    is_working: bool


@dataclass(frozen=True, kw_only=True)
class Details:
    """The rest, which takes the disk or a search."""

    itself: Peer
    incidents: list[dict[str, Any]]
    events: list[dict[str, Any]]
    unknown_readyz: list[dict[str, Any]]
    canary_idle_because: str | None
