"""The path of a finding: to the policy, the switch, the outbox and the store, in that order.

Its file is deleted last, and each step is harmless to repeat, so a crash loses nothing.
"""

import collections
import contextlib
import logging
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from kvwatch.agent import spans
from kvwatch.agent.blindness import blindness
from kvwatch.agent.clocks import Clocks
from kvwatch.agent.engines.local import LocalEngines
from kvwatch.agent.paging.outbox import Outbox
from kvwatch.agent.paging.pager import Pager, page_class
from kvwatch.agent.policy import LEAK, Action, Decision, Policy, problem_class
from kvwatch.agent.state import Scope
from kvwatch.agent.storage.store import STORAGE_ERRORS, Store
from kvwatch.agent.switch import Switch
from kvwatch.core.errors import FormatError
from kvwatch.core.findings import Finding, Kind
from kvwatch.core.folder import Folder
from kvwatch.core.modes import Mode, least_strict
from kvwatch.survey import inbox
from kvwatch.telemetry import tracing

log = logging.getLogger("kvwatch")

# An incident is over after this long without a finding. Hooks repeat `blind` every ten minutes.
QUIET_S = 900.0
# The canary may look only once in a quarter of an hour.
_LONGER_QUIET_S = dict.fromkeys([LEAK, Kind.CANARY_ANOMALY.value], 3600.0)
_SCOPES: dict[Action, Scope] = {Action.DISABLE: "model", Action.REMOVE_NODE: "node"}


@dataclass(frozen=True)
class Held:
    """A finding that was acted on, and could not be stored. Acting again would defeat an enable."""

    finding: Finding
    decision: Decision
    quiet_s: float


class Intake:
    def __init__(
        self,
        folder: Folder,
        store: Store,
        policy: Policy,
        switch: Switch,
        pager: Pager,
        outbox: Outbox,
        local: LocalEngines,
        mode_of: Callable[[str], Mode],
        clocks: Clocks,
    ) -> None:
        self.lock = threading.RLock()
        self.counts = collections.Counter(store.finding_counts())
        # Why a finding is still waiting.
        self.failure: Exception | None = None
        # Model and class -> when the agent last saw for itself that the problem was still there.
        self.standing: dict[tuple[str, str], float] = {}
        self.with_gpu: Callable[[Finding], Finding] = lambda finding: finding
        self._folder = folder
        self._store = store
        self._policy = policy
        self._switch = switch
        self._pager = pager
        self._outbox = outbox
        self._local = local
        self._mode_of = mode_of
        self._clocks = clocks
        self._held: dict[str, Held] = {}
        self._tripped: set[tuple[str, str | None]] = set()
        self._enables: dict[str, object] = {}
        with contextlib.suppress(*STORAGE_ERRORS):  # the clock may have been set back
            store.be_quiet_by(clocks.steady() + max(_LONGER_QUIET_S.values()))

    def held(self) -> list[Held]:
        """Oldest first."""
        return list(self._held.values())

    def take_findings(self, *more: Finding) -> None:
        """Those in the spool, then `more`, which have no file and wait in memory until stored.

        A finding that cannot be stored stays where it is, and holds up no other.
        """
        failure: Exception | None = None
        with self.lock:
            waiting = dict(self._held)
            self._tripped = set()
            for path, item in inbox.spooled(self._folder):
                if isinstance(item, Finding):
                    waiting.pop(item.id, None)
                try:
                    self._take_file(path, item)
                except STORAGE_ERRORS as error:
                    failure = error
            for finding in (*(held.finding for held in waiting.values()), *more):
                try:
                    self._handle(finding)
                except STORAGE_ERRORS as error:
                    failure = error
            self.failure = failure
        if failure:
            raise failure

    def note_standing(self, findings: Iterable[Finding]) -> None:
        """For findings whose ids repeat while their cause lasts. They end soon after it does."""
        with self.lock:
            self._tripped = set()
            for finding in findings:
                problem = (finding.model, problem_class(finding.kind))
                is_back = problem not in self.standing
                self.standing[problem] = self._clocks.awake()
                with contextlib.suppress(*STORAGE_ERRORS):  # `take_findings` tries again
                    if not self._handle(finding, quiet_s=0):
                        # Its page may have been silenced, or resolved while the cause was unseen.
                        decision = self._decide(finding)
                        if decision.action is Action.PAGE:
                            self._pager.page_finding(finding, decision, is_news=False)
                        if is_back:
                            self._store.reopen_incident_of(finding.id)

    def _take_file(self, path: Path, item: Finding | Exception) -> None:
        if isinstance(item, Finding):
            try:
                self._handle(item)
            except STORAGE_ERRORS:
                raise
            except Exception as error:
                # Left in the spool, it would stand in front of every later leak.
                log.exception("The finding in %s broke the agent", path.name)
                self._held.pop(item.id, None)
                item = FormatError(f"it broke the agent with {type(error).__name__}")
            else:
                path.unlink(missing_ok=True)
                return
        self._handle(blindness(path.name, f"cannot read {path.name}: {item}"))
        # What the system refused to open may be a sound leak, and is tried again.
        if not isinstance(item, OSError):
            path.rename(path.with_suffix(".unreadable"))

    def _handle(self, finding: Finding, quiet_s: float | None = None) -> bool:
        """Returns whether it was new."""
        with contextlib.suppress(*STORAGE_ERRORS):  # a broken database must not delay a latch
            if self._store.has(finding.id):
                self._held.pop(finding.id, None)
                return False
        if held := self._held.get(finding.id):
            self._keep(held)
            return True
        finding = self.with_gpu(finding)
        if quiet_s is None:
            quiet_s = _LONGER_QUIET_S.get(problem_class(finding.kind), QUIET_S)
        with spans.finding(finding):
            with tracing.span("policy"):
                decision = self._decide(finding)
                spans.note_decision(decision)
            held = Held(finding, decision, quiet_s)
            try:
                self._act(finding, decision)
                self._keep(held)
            except STORAGE_ERRORS:
                self._held[finding.id] = held
                self.counts[finding.kind.value] += 1
                raise
            self.counts[finding.kind.value] += 1
        return True

    def _keep(self, held: Held) -> None:
        finding, action = held.finding, held.decision.action
        if action in _SCOPES:
            self._switch.persist()
        self._outbox.persist()
        if self._store.add(finding, held.decision, self._clocks.steady() + held.quiet_s):
            level = logging.WARNING if action is Action.WARN else logging.ERROR
            summary = _summary(finding)
            log.log(level, "Incident on %r, action %s. %s", finding.model, action.value, summary)
        self._held.pop(finding.id, None)

    def _decide(self, finding: Finding) -> Decision:
        enable = self._switch.state.model(finding.model).enable
        if self._enables.get(finding.model) != enable:
            self._enables[finding.model] = enable
            self._policy.forget(finding.model)
        mode = self._mode_of(finding.model)
        if self._switch.control.mode is None:  # its engine may have observed, and be gone
            mode = least_strict(mode, finding.mode) or mode
        return self._policy.decide(finding, mode)

    def _act(self, finding: Finding, decision: Decision) -> None:
        page, scope = page_class(finding, decision), _SCOPES.get(decision.action)
        # One trip speaks for every finding that was already waiting when it was made.
        if scope and (finding.model, page) not in self._tripped:
            self._tripped.add((finding.model, page))
            with contextlib.suppress(*STORAGE_ERRORS):  # the caller's `persist` reports it
                self._switch.disable(
                    finding.model,
                    "policy",
                    _summary(finding),
                    scope=scope,
                    finding_id=finding.id,
                    page=page,
                    engines=self._local.names(finding.model),
                )
        self._pager.page_finding(finding, decision, is_news=True)


def _summary(finding: Finding) -> str:
    return f"{finding.kind.value}: {finding.detail}"
