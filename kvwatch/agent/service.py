"""The agent: findings go to the policy, and the policy's decisions go to the switch."""

import collections
import contextlib
import fcntl
import logging
import os
import sqlite3
import threading
import time

from kvwatch.agent import credentials
from kvwatch.agent.canary_schedule import CanarySchedule
from kvwatch.agent.config import Config
from kvwatch.agent.lookout import Lookout
from kvwatch.agent.policy import Action, Policy
from kvwatch.agent.ranks import Ranks, blindness
from kvwatch.agent.store import Store
from kvwatch.agent.switch import Switch
from kvwatch.agent.vetting import Vetting
from kvwatch.core.errors import InputError
from kvwatch.core.findings import Finding
from kvwatch.core.folder import Folder
from kvwatch.core.modes import DEFAULT_MODE, Mode
from kvwatch.survey import inbox
from kvwatch.survey.client import Client

log = logging.getLogger("kvwatch")

STORAGE_ERRORS = (OSError, sqlite3.Error)
_SCOPES = {Action.DISABLE: "model", Action.REMOVE_NODE: "node"}


class Agent:
    def __init__(self, config: Config, folder: Folder, client: Client) -> None:
        self.config = config
        self.folder = folder
        self._fallback_mode = _mode_from_environment()
        self._resources = contextlib.ExitStack()
        self._resources.callback(client.close)
        try:
            self._open_folder()
        except BaseException:
            self.close()
            raise
        self.ranks = Ranks(folder)
        self.lookout = Lookout(config, client)
        self.vetting = Vetting(config, self.store, self.mode_of)
        self.canary = CanarySchedule(
            config, folder, client, self.lookout, self.report, self.switch.is_disabled
        )
        self.finding_counts = collections.Counter(self.store.finding_counts())
        self._policy = Policy(config.actions)
        self._lock = threading.RLock()
        self._unstored: collections.deque[Finding] = collections.deque()

    def _open_folder(self) -> None:
        folder = self.folder
        try:
            folder.create()
            credentials.make_private_folder(folder)
            lock = self._resources.enter_context((folder.private / "lock").open("w"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.admin_token = credentials.Token(folder, credentials.ADMIN)
            self.webhook_token = credentials.Token(folder, credentials.WEBHOOK)
            self.store = Store(folder.private / "kvwatch.db")
            self._resources.callback(self.store.close)
            self.switch = Switch(folder, self.store, self.config.deployment)
            if self.config.mode:
                self.switch.set_mode(self.config.mode, "start-up settings")
        except BlockingIOError:
            raise InputError(f"another agent is already running on {folder.root}") from None
        except STORAGE_ERRORS as error:
            raise InputError(f"cannot use {folder.root} (KVWATCH_DIR): {error}") from error

    def close(self) -> None:
        self._resources.close()

    def mode_of(self, model: str | None = None) -> Mode:
        """Until a mode is set, the engines' own counts, so starting an agent tightens nothing."""
        modes = {r.mode for r in self.ranks.live() if model in (None, r.facts.model)}
        engines = next((mode for mode in Mode if mode in modes), None)
        return self.switch.control.mode or engines or self._fallback_mode

    def models(self) -> list[str]:
        names = {rank.report.facts.model for rank in self.ranks.all()}
        names |= {engine.model for engine in self.lookout.survey.engines}
        names |= {*self.switch.control.latches, *list(self.canary.latest)}
        return sorted(names | self.store.switched_models())

    def report(self, finding: Finding) -> None:
        """Take a finding that has no file behind it. It waits in memory until it is stored."""
        self._unstored.append(finding)
        self.take_findings()

    def take_findings(self) -> None:
        """A finding that cannot be stored stays where it is, and holds up no other."""
        failure: Exception | None = None
        with self._lock:
            for path, item in inbox.spooled(self.folder):
                try:
                    if isinstance(item, Finding):
                        self._handle(item)
                        path.unlink()
                    else:
                        self._handle(blindness(path.name, f"cannot read {path.name}: {item}"))
                        path.rename(path.with_suffix(".unreadable"))
                except STORAGE_ERRORS as error:
                    failure = error
            for finding in list(self._unstored):
                try:
                    self._handle(finding)
                    self._unstored.remove(finding)
                except STORAGE_ERRORS as error:
                    failure = error
        if failure:
            raise failure

    def look_around(self) -> None:
        """Read and vet the engines, and see that the control file still says what it should."""
        findings = self.ranks.refresh()
        self.folder.create()
        if self.switch.persist():
            detail = "the control file was missing or wrong, and has been rewritten"
            findings.append(blindness(f"control {time.time() // 600}", detail))
        findings += self.vetting.step(self.lookout.latest, self.ranks.live())
        with self._lock:
            for finding in findings:
                self._handle(finding)

    def set_mode(self, mode: Mode, by: str) -> None:
        with self._lock:
            self.take_findings()  # these were found under the old mode
            self.switch.set_mode(mode, by)

    def enable(self, model: str, by: str, reason: str, *, forced: bool) -> bool:
        with self._lock:
            self.take_findings()  # or one from before this enable would undo it
            self._policy.forget(model)
            return self.switch.enable(model, by, reason, forced=forced)

    def _handle(self, finding: Finding) -> None:
        with contextlib.suppress(*STORAGE_ERRORS):  # a broken database must not delay a latch
            if self.store.has(finding.id):
                return
        mode = self.switch.control.mode or finding.mode or self.mode_of(finding.model)
        decision = self._policy.decide(finding, mode)
        summary = f"{finding.kind.value}: {finding.detail}"
        if scope := _SCOPES.get(decision.action):
            self.switch.disable(finding.model, "policy", summary, finding.id, scope)
        new = self.store.add(finding, decision, disabled=self.switch.is_disabled(finding.model))
        self.finding_counts[finding.kind.value] += 1
        if new:
            level = logging.WARNING if decision.action is Action.WARN else logging.ERROR
            log.log(
                level,
                "Incident on %r, action %s. %s",
                finding.model,
                decision.action.value,
                summary,
            )


def _mode_from_environment() -> Mode:
    value = os.environ.get("KVWATCH_MODE", "").strip().lower() or DEFAULT_MODE.value
    try:
        # Where the hooks are off, a canary should not be the first thing to disable a model.
        return Mode.OBSERVE if value == "off" else Mode(value)
    except ValueError:
        raise InputError(f"KVWATCH_MODE={value!r} is not observe, block, enforce or off") from None
