"""Looks over all that can be wrong, pages for what is, and ends the incidents of what is not."""

import logging
from typing import TYPE_CHECKING

from kvwatch.agent.actions.base import FAILED, PENDING
from kvwatch.agent.actions.runner import OUT
from kvwatch.agent.blindness import blindness
from kvwatch.agent.paging import problems
from kvwatch.agent.policy import LEAK
from kvwatch.agent.process.urgency import giving_way
from kvwatch.agent.storage.store import STORAGE_ERRORS
from kvwatch.core.findings import Finding, Kind
from kvwatch.core.reports import UNKNOWN_VERSION

if TYPE_CHECKING:
    from kvwatch.agent.service import Agent

log = logging.getLogger("kvwatch")

# Longer than a restarted agent needs to notice a silent rank again.
STANDING_FOR_S = 45.0
_FIRST_CONTACT_S = 5.0


class Triage:
    def __init__(self, agent: "Agent") -> None:
        self.storage_problem: str | None = None
        self._agent = agent
        self._started = agent.clocks.awake()
        self._cut_off_since: float | None = None
        self._own_failure: Exception | None = None

    def step(self) -> None:
        agent = self._agent
        agent.pager.inherit()
        agent.pager.silences()  # so that a new one gets its end now
        # Or a page that a finding has just opened could be ended before its incident is stored.
        with agent.intake.lock:
            agent.outbox.begin_review()
            keys = agent.pager.page_latches() | self._fleet() | self._actions() | self._storage()
            try:
                keys |= self._incidents() | agent.judge.held_pages() | agent.drills.page_keys()
                agent.outbox.end_all_but(keys, can_send=bool(agent.config.pagerduty.routing_key))
                agent.switch.flush()
                self._own_failure = None
            except STORAGE_ERRORS as error:
                self._own_failure = error

    def blindness_to_the_fleet(self) -> list[Finding]:
        agent, findings = self._agent, []
        if agent.config.fleet and not agent.switch.state.joined:
            patience_s = min(_FIRST_CONTACT_S, agent.config.fleet.page_after_s)
            if agent.fleet.problem and agent.clocks.awake() - self._started >= patience_s:
                detail = (
                    "this node has never reached etcd, and cannot know which models are disabled"
                )
                findings.append(blindness(f"{agent.node.id} has not joined", detail))
        if lack := agent.fleet.lack_of_room:
            findings.append(blindness(lack, lack))
        for name, why in agent.fleet.unreadable().items():
            findings.append(blindness(f"{name} {why}", f"cannot read {name} in etcd: {why}"))
        return findings

    def _fleet(self) -> set[str]:
        agent, now = self._agent, self._agent.clocks.awake()
        cause, config = agent.fleet.problem, agent.config.fleet
        if not (cause and config):
            self._cut_off_since = None
            return set()
        self._cut_off_since = self._cut_off_since or now
        summary = f"{agent.node.name} cannot reach etcd, and protects only itself"
        problem = agent.pager.problem(problems.FLEET_UNREACHABLE, None, summary, {"cause": cause})
        # A node that has never joined reports `blind` instead.
        if agent.switch.state.joined and now - self._cut_off_since >= config.page_after_s:
            agent.pager.page(problem)
        return {problem.key}

    def _actions(self) -> set[str]:
        agent, keys = self._agent, set()
        for job in giving_way(agent.actions.jobs(), 20):
            if job.state in (PENDING, FAILED):
                aim = "take the model out" if job.goal == OUT else "bring the model back"
                problem = agent.pager.problem(
                    problems.ACTION_FAILED,
                    job.model,
                    f"{job.action} could not {aim}: {job.detail}",
                    {"action": job.action, "node": agent.node.name, "cause": job.detail},
                    part=job.action,
                )
                keys.add(problem.key)
                if job.state == FAILED:
                    agent.pager.page(problem)
        return keys

    def _storage(self) -> set[str]:
        agent = self._agent
        error = agent.intake.failure or self._own_failure
        cause = (
            agent.reserve.problem
            or agent.write_probe.problem
            or (f"cannot write to {agent.folder.root}: {error}" if error else None)
        )
        if cause and not self.storage_problem:
            log.critical("The agent's storage is failing: %s", cause)
        self.storage_problem = cause
        if cause is None:
            return set()
        summary = f"findings and latches on {agent.node.name} may not be stored: {cause}"
        problem = agent.pager.problem(problems.STORAGE, None, summary, {"node": agent.node.name})
        agent.pager.page(problem)
        return {problem.key}

    def _incidents(self) -> set[str]:
        agent, now, keys = self._agent, self._agent.clocks.steady(), set()
        standing, awake = agent.intake.standing, agent.clocks.awake()
        for ended in [p for p, seen in standing.items() if awake - seen >= STANDING_FOR_S]:
            del standing[ended]
        for incident in giving_way(agent.store.open_incidents(), 20):
            model, name = incident["model"], incident["class"]
            is_quiet = now >= incident["quiet_at"] and awake - self._started >= STANDING_FOR_S
            gap = self._lasting_gap(model) if name == Kind.BLIND.value else None
            is_latched = name == LEAK and agent.switch.state.model(model).is_out_everywhere
            if is_quiet and not ((model, name) in standing or gap or is_latched):
                agent.store.close_incident(
                    incident["id"], max(agent.clock(), incident["last_seen"])
                )
            elif incident["pages"]:
                problem = agent.pager.problem(name, model, gap or "")
                keys.add(problem.key)
                if gap:  # its one finding may have come during a silence
                    agent.pager.page(problem)
        return keys

    def _lasting_gap(self, model: str) -> str | None:
        """The blindness that an engine reports only once, as it starts."""
        for report in self._agent.ranks.live():
            if report.facts.model != model:
                continue
            if missing := [name for name, is_attached in report.hooks.items() if not is_attached]:
                return f"hooks did not attach on {report.facts.engine}: {', '.join(missing)}"
            if UNKNOWN_VERSION in report.coverage.values():
                return f"{report.facts.engine} runs an unknown version, and nothing is verified"
        return None
