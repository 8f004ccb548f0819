"""What the agent raises alerts for besides findings and latches, and when those alerts end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kvwatch.agent.actions.base import FAILED, OUT, PENDING, JobBoard
from kvwatch.agent.alerting.manager import AlertManager
from kvwatch.agent.alerting.outbox import Outbox
from kvwatch.agent.config.schema import LiveConfig
from kvwatch.agent.fleet.base import Fleet
from kvwatch.agent.intake.intake import Intake
from kvwatch.agent.inventory.ranks import Ranks
from kvwatch.agent.model import problems
from kvwatch.agent.model.clocks import Clocks
from kvwatch.agent.model.node import Node, blind_finding
from kvwatch.agent.model.policy import LEAK
from kvwatch.agent.process.urgency import giving_way
from kvwatch.agent.storage.database import STORAGE_ERRORS, Database
from kvwatch.agent.storage.disk import Reserve, WriteProbe
from kvwatch.agent.switch.switch import Switch
from kvwatch.core.findings import Finding, Kind
from kvwatch.core.folder import Folder
from kvwatch.core.messages import log
from kvwatch.core.reports import UNKNOWN_VERSION

# Longer than a restarted agent needs to notice a silent rank again.
STANDING_FOR_S = 45.0
_FIRST_CONTACT_S = 5.0


@dataclass
class FleetSource:
    config: LiveConfig
    node: Node
    fleet: Fleet
    switch: Switch
    alerts: AlertManager
    clocks: Clocks

    def __post_init__(self) -> None:
        self._started = self.clocks.awake()
        self._cut_off_since: float | None = None

    def __call__(self) -> set[str]:
        now, cause, config = self.clocks.awake(), self.fleet.problem, self.config.current.fleet
        if not (cause and config):
            self._cut_off_since = None
            return set()
        self._cut_off_since = self._cut_off_since or now
        summary = f"{self.node.name} cannot reach {self.fleet.store_name}, and protects only itself"
        alert = self.alerts.alert(problems.FLEET_UNREACHABLE, None, summary, {"cause": cause})
        # A node that has never joined reports `blind` instead.
        if self.switch.state.joined and now - self._cut_off_since >= config.page_after_s:
            self.alerts.open(alert)
        return {alert.key}

    def findings(self) -> list[Finding]:
        fleet, config, found = self.fleet, self.config.current.fleet, []
        is_unjoined = fleet.problem and not self.switch.state.joined
        waited_s = self.clocks.awake() - self._started
        if config and is_unjoined and waited_s >= min(_FIRST_CONTACT_S, config.page_after_s):
            detail = (
                f"this node has never reached {fleet.store_name},"
                " and cannot know which models are disabled"
            )
            found.append(blind_finding(f"{self.node.id} has not joined", detail))
        if warning := fleet.warning:
            found.append(blind_finding(warning, warning))
        for name, why in fleet.unreadable().items():
            detail = f"cannot read {name} in {fleet.store_name}: {why}"
            found.append(blind_finding(f"{name} {why}", detail))
        return found


def failed_actions(board: JobBoard, alerts: AlertManager, node: Node) -> set[str]:
    keys = set()
    for job in giving_way(board.jobs(), 20):
        if job.state in (PENDING, FAILED):
            keys.add(alerts.key(problems.ACTION_FAILED, job.model, job.action))
        if job.state == FAILED:
            aim = "take the model out" if job.goal == OUT else "bring the model back"
            summary = f"{job.action} could not {aim}: {job.detail}"
            about = {"action": job.action, "node": node.name, "cause": job.detail}
            alerts.open(alerts.alert(problems.ACTION_FAILED, job.model, summary, about, job.action))
    return keys


@dataclass
class StorageSource:
    folder: Folder
    node: Node
    reserve: Reserve
    write_probe: WriteProbe
    intake: Intake
    alerts: AlertManager
    problem: str | None = None
    # Of the evaluator's own last writes.
    failure: Exception | None = None

    def __call__(self) -> set[str]:
        error, node = self.intake.failure or self.failure, self.node.name
        cause = self.reserve.problem or self.write_probe.problem
        cause = cause or (f"cannot write to {self.folder.root}: {error}" if error else None)
        if cause and not self.problem:
            log.critical("The agent's storage is failing: %s", cause)
        self.problem = cause
        if cause is None:
            return set()
        summary = f"findings and latches on {node} may not be stored: {cause}"
        self.alerts.open(
            alert := self.alerts.alert(problems.STORAGE, None, summary, {"node": node})
        )
        return {alert.key}


@dataclass
class IncidentSource:
    """It also closes the incidents that are over."""

    db: Database
    ranks: Ranks
    switch: Switch
    intake: Intake
    alerts: AlertManager
    clocks: Clocks

    def __post_init__(self) -> None:
        self._started = self.clocks.awake()

    def __call__(self) -> set[str]:
        now, awake = self.clocks.steady(), self.clocks.awake()
        standing, keys = self.intake.standing, set()
        for ended in [p for p, seen in standing.items() if awake - seen >= STANDING_FOR_S]:
            del standing[ended]
        for incident in giving_way(self.db.open_incidents(), 20):
            model, name = incident["model"], incident["class"]
            is_quiet = now >= incident["quiet_at"] and awake - self._started >= STANDING_FOR_S
            gap = self._lasting_gap(model) if name == Kind.BLIND.value else None
            is_latched = name == LEAK and self.switch.state.model(model).is_out_everywhere
            if is_quiet and not ((model, name) in standing or gap or is_latched):
                self.db.close_incident(
                    incident["id"], max(self.clocks.wall(), incident["last_seen"])
                )
            elif incident["pages"]:
                keys.add(self.alerts.key(name, model))
                if gap:  # its one finding may have come during a silence
                    self.alerts.open(self.alerts.alert(name, model, gap))
        return keys

    def _lasting_gap(self, model: str) -> str | None:
        """What an engine reports as `blind` only once, as it starts."""
        for report in (report for report in self.ranks.live() if report.facts.model == model):
            if missing := [name for name, is_attached in report.hooks.items() if not is_attached]:
                return f"hooks did not attach on {report.facts.engine}: {', '.join(missing)}"
            if UNKNOWN_VERSION in report.coverage.values():
                return f"{report.facts.engine} runs an unknown version, and nothing is verified"
        return None


@dataclass(frozen=True)
class AlertEvaluator:
    config: LiveConfig
    alerts: AlertManager
    outbox: Outbox
    switch: Switch
    intake: Intake
    storage: StorageSource
    # Each raises its alerts, and returns the keys of those that are to stay open.
    sources: Sequence[Callable[[], set[str]]]

    def step(self) -> None:
        self.alerts.inherit()
        # Or an alert that a finding has just opened could be ended before its incident is stored.
        with self.intake.lock:
            self.outbox.begin_review()
            try:
                keys = {key for source in self.sources for key in source()}
                can_send = bool(self.config.current.pagerduty.routing_key)
                self.outbox.end_all_but(keys, can_send=can_send)
                self.switch.flush()
                self.storage.failure = None
            except STORAGE_ERRORS as error:
                self.storage.failure = error
