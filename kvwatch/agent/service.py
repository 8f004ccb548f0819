"""The agent: its parts, and how they are joined.

A finding goes from `intake` through `policy` to `switch`. From there `fleet` spreads the latch,
`actions` carries it to routers and the like, and `pager` fills the `outbox`.
"""

import contextlib
import fcntl
import logging
import socket
from collections.abc import Callable, Iterable

import httpx

from kvwatch.agent import credentials
from kvwatch.agent.actions import assemble
from kvwatch.agent.actions.load_balancer import Checks
from kvwatch.agent.actions.runner import Runner
from kvwatch.agent.annotations import Annotator
from kvwatch.agent.backlog import Backlog
from kvwatch.agent.blindness import SelfCheck, blindness
from kvwatch.agent.canary.schedule import CanarySchedule
from kvwatch.agent.canary.sight import Sight
from kvwatch.agent.clocks import Clocks
from kvwatch.agent.comeback import Comeback
from kvwatch.agent.config import FIXED_AT_START, Config, mode_from_environment
from kvwatch.agent.drill import Drills
from kvwatch.agent.engines.finder import is_loopback
from kvwatch.agent.engines.local import LocalEngines
from kvwatch.agent.engines.lookout import Lookout
from kvwatch.agent.engines.ranks import LIVE, Ranks, RankStatus
from kvwatch.agent.engines.roster import Roster
from kvwatch.agent.engines.skipping import SkippingChecks
from kvwatch.agent.engines.vetting import Vetting
from kvwatch.agent.fleet import introduction
from kvwatch.agent.fleet.base import Fleet
from kvwatch.agent.fleet.members import Member
from kvwatch.agent.fleet.shared import SharedFleet
from kvwatch.agent.gpu.health import Gpus
from kvwatch.agent.history import Event
from kvwatch.agent.identity import Node, new_id
from kvwatch.agent.intake import Intake
from kvwatch.agent.judge import Judge
from kvwatch.agent.paging.outbox import Outbox
from kvwatch.agent.paging.pager import Pager
from kvwatch.agent.paging.sender import Sender
from kvwatch.agent.policy import Policy
from kvwatch.agent.settings.values import split_address
from kvwatch.agent.state import ModeChoice, Settings
from kvwatch.agent.storage import permissions
from kvwatch.agent.storage.disk import Reserve, WriteProbe
from kvwatch.agent.storage.retention import Retention
from kvwatch.agent.storage.store import STORAGE_ERRORS, Store
from kvwatch.agent.switch import Switch
from kvwatch.agent.triage import Triage
from kvwatch.agent.views.evidence import Evidence
from kvwatch.agent.views.incident_report import IncidentReports
from kvwatch.agent.views.open_incidents import OpenIncidents
from kvwatch.agent.wire import changed
from kvwatch.core.errors import InputError
from kvwatch.core.findings import Finding
from kvwatch.core.folder import Folder
from kvwatch.core.modes import Mode, least_strict
from kvwatch.survey.client import Client
from kvwatch.survey.transport import Bounded, fresh_connections

log = logging.getLogger("kvwatch")

_WILDCARDS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Agent:
    def __init__(
        self,
        config: Config,
        folder: Folder,
        client: Client,
        *,
        transport: httpx.BaseTransport | None = None,
        clocks: Clocks | None = None,
    ) -> None:
        self.config = config
        self.folder = folder
        self.client = client
        self.transport = transport
        self.clocks = clocks or Clocks()
        self.clock = self.clocks.wall
        self.read_config: Callable[[], Config] = lambda: self.config
        # Why the last reload was refused.
        self.reload_problem: str | None = None
        # False while a loop that findings or latches depend on hangs.
        self.is_working: Callable[[], bool] = lambda: True
        self._fallback_mode = mode_from_environment()
        self._resources = contextlib.ExitStack()
        self._resources.callback(client.close)
        try:
            self._open_folder()
            self._join_parts()
        except BlockingIOError:
            self.close()
            raise InputError(f"another agent is already running on {folder.root}") from None
        except BaseException as error:
            self.close()
            if isinstance(error, STORAGE_ERRORS):
                raise InputError(f"cannot use {folder.root} (KVWATCH_DIR): {error}") from error
            raise

    def _open_folder(self) -> None:
        folder, config = self.folder, self.config
        folder.create()
        self._exposure = permissions.secure(folder)
        credentials.make_private_folder(folder)
        lock = self._resources.enter_context((folder.private / "lock").open("w"))
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        self.write_probe = WriteProbe(folder)
        self.reserve = Reserve(folder)
        self.reserve.release_if_full()
        self.node = Node.of(folder, config.node)
        self.store = Store(folder.private / "kvwatch.db")
        self._resources.callback(self.store.close)
        waits = bool(config.fleet and config.fleet.refuse_until_known)
        self.switch = Switch(
            folder, self.store, config.deployment, self.node, self.clocks, refuse_until_known=waits
        )
        permissions.keep_from_ageing(folder)

    def _join_parts(self) -> None:
        config, folder, store, switch = self.config, self.folder, self.store, self.switch
        node, clocks = self.node, self.clocks
        # With a transport of its own, the client sends no key to a proxy.
        http = httpx.Client(transport=Bounded(self.transport or fresh_connections()))
        self.http = self._resources.enter_context(http)
        self.self_check = SelfCheck(clocks)
        self.retention = Retention(store, clocks.steady)
        self.ranks = Ranks(folder, clocks.awake)
        self.gpus = Gpus(clocks.steady)
        self.lookout = Lookout(config, self.client)
        self.lookout.removed = self._removed_workers
        self.roster = Roster(self)
        self.local = LocalEngines(self.ranks, self.lookout, self.roster, store)
        switch.engines = self.local
        self._skipping = SkippingChecks(clocks.awake)
        self.open_incidents = OpenIncidents(store)
        self.vetting = Vetting(config, store, self.mode_of, clocks.steady)
        self.fleet = (
            SharedFleet(switch, node, config.fleet) if config.fleet else Fleet(switch, node)
        )
        self._resources.callback(self.fleet.close)

        self.outbox = Outbox(store, clocks.steady)
        self.pager = Pager(self.outbox, switch, self.fleet, node, clocks)
        self.sender = Sender(
            self.outbox, lambda: self.config, node.name, self.address, self.record, clocks
        )
        self.policy = Policy(config.actions)
        self.backlog = Backlog(folder, store, clocks)
        self.judge = Judge(
            self.backlog, store, self.policy, switch, self.pager, self.local, self.mode_of
        )
        self.judge.with_gpu = self._with_gpu
        self.intake = Intake(folder, self.backlog, self.judge, store, switch, self.outbox, clocks)
        switch.before_mode_change = lambda: self.intake.before_mode_change(self._engines_modes)
        self.annotator = Annotator(store, node.name, lambda: self.config)
        self.readiness_checks = Checks(clocks.awake)
        self.actions = Runner(switch, store, node.name, clocks.awake)
        self.canary = CanarySchedule(
            folder,
            self.client,
            Sight(folder, self.client, self.lookout, self.ranks, switch, self.fleet, clocks.steady),
            self.fleet,
            node,
            self._report_calmly,
            clocks,
        )

        self.triage = Triage(self)
        self.comeback = Comeback(self)
        self.drills = Drills(self)
        self.evidence = Evidence(self)
        self.reports = IncidentReports(self)
        self.fleet.answerers = {
            "latch": self.comeback.answer,
            "drill": self.drills.answer,
            "drill_heard": self.drills.note,
            "findings": self.evidence.answer_findings,
            "history": self.reports.answer_history,
        }
        self._apply(config, sets_mode=True)

    def close(self) -> None:
        self._resources.close()

    def reload(self) -> None:
        """On any error the old settings stay in force."""
        try:
            old, new = self.config, self.read_config()
            if fixed := [
                name for name in FIXED_AT_START if getattr(old, name) != getattr(new, name)
            ]:
                raise InputError(f"a change to {', '.join(fixed)} needs a restart")
            self._apply(new, sets_mode=new.mode is not old.mode)
        except (InputError, *STORAGE_ERRORS) as error:
            self.reload_problem = str(error)
            log.error("The settings were not reloaded, and the old ones stay: %s", error)
            raise
        self.reload_problem = None
        log.info("Reloaded the settings")

    def _apply(self, config: Config, *, sets_mode: bool) -> None:
        keyring = credentials.Keyring(self.folder, config)
        if sets_mode and config.mode:
            # Not shared, or each restart of any node would undo the fleet's `kvwatch mode`.
            chosen = self._with_mode(self.switch.state.settings, config.mode, "the settings", False)
            self.switch.merge_settings(chosen)
        self.keyring = keyring
        self.config = self.lookout.config = self.vetting.config = config
        self.policy.configure(config.actions)
        self.actions.page_after_s = config.switch.page_after_s
        self.actions.actions = list(assemble.actions(self))
        self.outbox.retry_all()

    def mode_of(self, model: str | None = None) -> Mode:
        """The mode that is shown, and by which the policy decides."""
        ranks = self.ranks.all()
        return self.mode_among(rank for rank in ranks if model in (None, rank.report.facts.model))

    def mode_among(self, among: Iterable[RankStatus]) -> Mode:
        """Until one is set, the engines' own counts, so starting an agent tightens nothing."""
        if mode := self.switch.control.mode:
            return mode
        ranks = list(among)
        meant = {r.report.mode for r in ranks if r.state == LIVE and not r.report.mode_is_mistyped}
        if not meant and any(rank.report.mode_is_mistyped for rank in ranks):
            return Mode.OBSERVE
        return least_strict(*meant) or self._fallback_mode

    def models(self) -> list[str]:
        names = {rank.report.facts.model for rank in self.ranks.all()}
        names |= {engine.model for engine in self.lookout.survey.engines}
        names |= {engine.model for peer in self.fleet.peers() for engine in peer.member.engines}
        return sorted({*names, *self.switch.state.models, *self.canary.models()})

    def member(self) -> Member:
        return introduction.introduce(self)

    def address(self) -> str:
        """Where a responder finds this agent."""
        host = split_address(self.config.listen)[0]
        return self.config.url or self._url(socket.gethostname() if host in _WILDCARDS else host)

    def own_address(self) -> str:
        host = split_address(self.config.listen)[0]
        return self._url(_WILDCARDS.get(host, host))

    def listens_on_loopback(self) -> bool:
        return is_loopback(split_address(self.config.listen)[0])

    def report(self, finding: Finding) -> None:
        self.intake.report(finding)

    def take_findings(self) -> None:
        self.intake.take_findings()

    def record(self, event: Event) -> None:
        """For history that nothing depends on."""
        with contextlib.suppress(*STORAGE_ERRORS):
            self.store.add_event(event)

    def look_around(self) -> None:
        """Read and vet the engines, and see that the control file still says what it should."""
        try:
            self._watch()
        finally:
            self._mend_the_control_file()

    def _watch(self) -> None:
        for finding in self.self_check.take():
            self._report_calmly(finding)
        standing = self.ranks.refresh(can_write=not self.write_probe.problem)
        standing += self.self_check.of_the_folder(self.triage.storage_problem)
        standing += self.triage.blindness_to_the_fleet()
        with contextlib.suppress(OSError, InputError):  # the folder's own faults are reported above
            self._exposure = permissions.secure(self.folder)
        # An engine that is root closes it as it starts, and until then there is nothing to lose.
        if self._exposure and (self.ranks.all() or self.switch.control.latches):
            standing.append(blindness(self._exposure, self._exposure))
        self.roster.step()
        reports = [self.roster.with_recent(report) for report in self.ranks.live()]
        standing += self._skipping.step(reports)
        try:
            standing += self.vetting.step(self.lookout.latest, reports)
        finally:
            self.intake.note_standing(standing)
            self.open_incidents.refresh()
        self.canary.watch()

    def _mend_the_control_file(self) -> None:
        self.folder.create()
        if damage := self.switch.damage:
            self.switch.damage = None
            self._report_calmly(blindness(new_id(), damage))
        if self.switch.persist():
            detail = "the control file was missing or wrong, and has been rewritten"
            self.report(blindness(f"control {self.clocks.steady() // 600}", detail))

    def beat(self) -> None:
        self.self_check.beat(self.config.frozen_after_s)

    def tend_disk(self) -> None:
        self.reserve.step()
        self.write_probe.step()
        self.switch.file.keep_a_spare()

    def prune(self) -> None:
        retention = self.config.retention
        self.retention.step(retention.findings, retention.days * 86_400)

    def run_canary(self) -> None:
        self.canary.step()
        self.fleet.release_idle_canaries()

    def set_mode(self, mode: Mode, by: str) -> None:
        self.fleet.update_settings(lambda now: self._with_mode(now, mode, by, self.fleet.is_shared))

    def _engines_modes(self) -> dict[str, Mode]:
        return {name: self.mode_of(name) for name in {r.facts.model for r in self.ranks.live()}}

    def _with_mode(self, settings: Settings, mode: Mode, by: str, is_shared: bool) -> Settings:
        last = settings.mode
        # A node that has left its fleet must still be able to outrank the fleet's last choice.
        is_shared |= bool(last and last.shared and not self.fleet.is_shared)
        if last and (last.mode, last.shared) == (mode, is_shared):
            return settings
        choice = ModeChoice(
            mode=mode,
            shared=is_shared,
            serial=last.serial + 1 if last else 1,
            time=self.clock(),
            node=self.node.name,
            by=by,
        )
        return changed(settings, mode=choice)

    def _report_calmly(self, finding: Finding) -> None:
        with contextlib.suppress(*STORAGE_ERRORS):  # it is acted on, and waits in memory
            self.report(finding)

    def _with_gpu(self, finding: Finding) -> Finding:
        return self.gpus.attach(finding, (rank.report.facts for rank in self.ranks.all()))

    def _removed_workers(self) -> list[str]:
        held = (state for state in self.switch.state.models.values() if state.is_out_everywhere)
        return [worker.url for state in held for worker in state.workers.values() if worker.out]

    def _url(self, host: str) -> str:
        scheme, port = "https" if self.config.tls else "http", split_address(self.config.listen)[1]
        return f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}"
