"""The path of a finding: to the policy, the switch, the outbox and the store, in that order.

Its file is deleted last, and each step is harmless to repeat, so a crash loses nothing.

The spool is gone through twice. `skim` starts with the newest, and has whatever could lead to a new
latch or page judged at once. `store_some` starts with the oldest, and stores all in batches.
"""

import contextlib
import itertools
import json
import logging
import os
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass

from kvwatch.agent.alerting.outbox import Outbox
from kvwatch.agent.intake.judge import Held, Judge, summary
from kvwatch.agent.model.clocks import Clocks
from kvwatch.agent.model.node import blind_finding
from kvwatch.agent.model.policy import LEAK, Response, problem_class
from kvwatch.agent.process.descriptors import with_reserve
from kvwatch.agent.process.urgency import give_way, urgent
from kvwatch.agent.storage.backlog import Backlog, Place
from kvwatch.agent.storage.database import STORAGE_ERRORS, Database
from kvwatch.agent.switch.switch import Switch
from kvwatch.core.findings import Finding, Kind
from kvwatch.core.folder import Folder
from kvwatch.core.messages import FormatError, log
from kvwatch.engines import hook_files

# An incident is over after this long without a finding. Hooks repeat `blind` every ten minutes.
QUIET_S = 900.0
# The canary may look only once in a quarter of an hour.
_LONGER_QUIET_S = dict.fromkeys([LEAK, Kind.CANARY_ANOMALY.value], 3600.0)
# These keep each piece of work, and so a new leak's wait for it, to some milliseconds.
BATCH, STORED_AT_ONCE = 25, 200
_SKIMMED_AT_ONCE, _SKIMMED_BYTES = 500, 1 << 20
_USUAL_BYTES = 1 << 14


@dataclass(eq=False)
class Intake:
    folder: Folder
    backlog: Backlog
    judge: Judge
    db: Database
    switch: Switch
    outbox: Outbox
    clocks: Clocks

    def __post_init__(self) -> None:
        # While it is held, no finding is stored. Latches do not wait for it.
        self.lock = threading.RLock()
        # Set when there is something to store.
        self.wake = threading.Event()
        self.counts = self.judge.counts
        self.held = self.judge.held
        # Model and class -> when the agent last saw for itself that the problem was still there.
        self.standing: dict[tuple[str, str], float] = {}
        self._spool = self.folder.spool
        self._skimming = threading.Lock()
        # What a decision rests on -> the number of the newest such finding that was judged.
        self._judged: dict[object, int] = {}
        # By a finding's id or a file's name. The longest untried comes first.
        self._failures: dict[str, Exception] = {}
        with contextlib.suppress(*STORAGE_ERRORS):  # the clock may have been set back
            self.db.be_quiet_by(self.clocks.steady() + max(_LONGER_QUIET_S.values()))

    @property
    def failure(self) -> Exception | None:
        """Why a finding is still waiting."""
        return next(iter(list(self._failures.values())), None)

    def report(self, finding: Finding) -> None:
        """For one that has no file. If it cannot be stored, it is acted on and waits in memory."""
        (outcome,) = self.judge.take([(finding, self.backlog.without_a_file())])
        if isinstance(outcome, Exception):
            raise outcome
        if outcome:
            self._keep([outcome])
            if failure := self._failures.get(finding.id):
                raise failure

    def report_anyway(self, finding: Finding) -> None:
        with contextlib.suppress(*STORAGE_ERRORS):
            self.report(finding)

    def note_standing(self, findings: Sequence[Finding]) -> None:
        """For findings whose ids repeat while their cause lasts. They end soon after it does."""
        for first in range(0, len(findings), BATCH):
            give_way()
            self._note_standing(findings[first : first + BATCH])

    def before_enable(self) -> None:
        """Afterwards no finding that waits can set a latch, not even after a restart."""
        self._judge_all()
        self.switch.save_cuts()

    def skim(self) -> None:
        """One piece of the work."""
        with urgent(), self._skimming:
            is_crowded, picked = len(self.backlog) > BATCH, list[tuple[Finding, Place]]()
            if not is_crowded:
                self._judged = {}
            size = 0
            for _ in range(_SKIMMED_AT_ONCE):
                is_enough = len(picked) == BATCH or size >= _SKIMMED_BYTES
                if is_enough or (place := self.backlog.next_to_skim()) is None:
                    break
                # Whatever is wrong with a file is for `store_some` to say.
                with contextlib.suppress(OSError, FormatError):
                    content = self._content(place)
                    size += len(content)
                    if found := self._if_telling(content, place, is_crowded):
                        picked.append((found, place))
            if picked:
                self.judge.take(picked[::-1])
        if picked or not self.backlog.is_read:
            self.wake.set()

    def store_some(self) -> bool:
        """One batch of files, and one of findings in memory. Returns whether more is due."""
        with self.lock:
            read = [held for _ in range(STORED_AT_ONCE // BATCH) for held in self._judge_files()]
            # In the order of their files, as far as that costs no waiting.
            due = {held.finding.id: held for held in read}
            others = {h.finding.id: h for h in self.held() if h.finding.id not in due}
            retried = [key for key in self._failures if key in others]
            untried = [key for key in others if key not in self._failures]
            turn = (untried + retried)[:STORED_AT_ONCE]
            self._keep([*(others[key] for key in turn), *due.values()])
            self.backlog.tidy()
            is_failing = any(key in self._failures for key in turn)
            waiting = untried if is_failing else others
            return not self.backlog.is_read or len(waiting) > STORED_AT_ONCE

    def _judge_all(self) -> None:
        self.backlog.look()
        self.skim()
        while not self.backlog.is_skimmed:
            time.sleep(0.001)  # lets the thread that hears of new files have its turn
            self.skim()
        with self._skimming:  # another thread may have taken the last of them
            pass

    def _content(self, place: Place) -> bytes:
        return with_reserve(lambda: _read(f"{self._spool}/{place.file}"))

    def _if_telling(self, content: bytes, place: Place, is_crowded: bool) -> Finding | None:
        """In a crowd, only the newest of those that must be judged alike is read in full."""
        grounds = self._grounds(content, place) if is_crowded else None
        if grounds and self._judged.get(grounds, 0) >= place.number:
            return None
        finding = hook_files.parse(content, Finding)
        if grounds:
            with contextlib.suppress(*STORAGE_ERRORS):
                if self.db.known([finding.id]):
                    return None
            self._judged[grounds] = place.number
        return finding

    def _grounds(self, content: bytes, place: Place) -> object:
        """None where the policy counts findings, or the record is odd."""
        try:
            record = json.loads(content)
            model, kind, at = record["model"], record["kind"], record["time"]
            mode_cut = self.backlog.mode_cut_after(place, at)
            trips = self.backlog.trip_cuts_after(model, place, at)
            facts = repr((model, kind, record.get("mode"), record.get("blocked")))
        except (ValueError, LookupError, TypeError, RecursionError):
            return None
        is_counted = kind == Kind.CHECKSUM_MISMATCH.value
        return None if is_counted else (facts, id(mode_cut), *(trip.serial for trip in trips))

    def _judge_files(self) -> list[Held]:
        """The next batch."""
        sound: list[tuple[Finding, Place]] = []
        for place in itertools.islice(iter(self.backlog.next_to_read, None), BATCH):
            give_way()
            try:
                sound.append((hook_files.parse(self._content(place), Finding), place))
            except FileNotFoundError:
                self._remove(str(place.file))
            except (OSError, FormatError) as error:
                self._set_aside(str(place.file), error)
        held = []
        for (_, place), outcome in zip(sound, self.judge.take(sound) if sound else (), strict=True):
            if isinstance(outcome, Held):
                held.append(outcome)
            elif outcome:
                self._set_aside(str(place.file), _broke(outcome))
            else:
                self._remove(str(place.file))
        return held

    def _note_standing(self, findings: Sequence[Finding]) -> None:
        places = [(finding, self.backlog.without_a_file()) for finding in findings]
        outcomes = self.judge.take(places, are_standing=True)
        with self.lock:
            paged = set()
            for finding, outcome in zip(findings, outcomes, strict=True):
                problem = (finding.model, problem_class(finding.kind))
                is_back = problem not in self.standing
                self.standing[problem] = self.clocks.awake()
                if outcome is None and (problem, finding.engine) not in paged:
                    paged.add((problem, finding.engine))
                    self.judge.alert_again(finding)
                if outcome is None and is_back:
                    with contextlib.suppress(*STORAGE_ERRORS):
                        self.db.reopen_incident_of(finding.id)
            self._keep([outcome for outcome in outcomes if isinstance(outcome, Held)])

    def _keep(self, batch: Sequence[Held]) -> None:
        """Each ends up stored, set aside, or with its failure noted."""
        if not batch:
            return
        with self.lock:
            try:
                self._commit(batch)
            except Exception as error:
                if len(batch) > 1:
                    for held in batch:
                        self._keep([held])
                    return
                (held,) = batch
                self._failures.pop(held.finding.id, None)
                if isinstance(error, STORAGE_ERRORS):
                    self._failures[held.finding.id] = error
                    return
                log.exception("The finding %r broke the agent", held.finding.id)
                self.judge.release(batch)
                for name in held.files:
                    self._set_aside(name, _broke(error))
                return
            self.judge.release(batch)
            for held in batch:
                self._failures.pop(held.finding.id, None)
                for name in held.files:
                    give_way()
                    self._remove(name)

    def _commit(self, batch: Sequence[Held]) -> None:
        if any(held.trip for held in batch):
            self.switch.flush()
        self.outbox.persist()
        opened, now = [], self.clocks.steady()
        stored = self.db.known([held.finding.id for held in batch])
        with self.switch.without_enables(), self.db.transaction():
            for held in {h.finding.id: h for h in batch if h.finding.id not in stored}.values():
                finding = held.finding
                quiet_s = _LONGER_QUIET_S.get(problem_class(finding.kind), QUIET_S)
                quiet_at = now if held.is_standing else now + quiet_s
                if self.db.add(finding, held.decision, quiet_at, self.judge.ended(held)):
                    opened.append(held)
        for held in opened:
            finding, action = held.finding, held.decision.action
            level = logging.WARNING if action is Response.WARN else logging.ERROR
            what = summary(finding)
            log.log(level, "Incident on %r, action %s. %s", finding.model, action.value, what)

    def _set_aside(self, name: str, error: Exception) -> None:
        path = self._spool / name
        try:
            self.report(blind_finding(name, f"cannot read {name}: {error}"))
            # What the system refused to open may be a sound leak, and is tried again.
            if isinstance(error, OSError):
                self._failures.pop(name, None)
                self.backlog.postpone(name)
                return
            path.rename(path.with_suffix(".unreadable"))
        except STORAGE_ERRORS as failure:
            self._try_later(name, failure)
        else:
            self._remove(name)

    def _remove(self, name: str) -> None:
        try:
            (self._spool / name).unlink(missing_ok=True)
        except OSError as error:
            self._try_later(name, error)
        else:
            self._failures.pop(name, None)
            self.backlog.forget(name)

    def _try_later(self, name: str, failure: Exception) -> None:
        self._failures[name] = failure
        self.backlog.postpone(name)


def _read(path: str) -> bytes:
    """With the fewest system calls, as each one gives up the interpreter. A pipe does not hang."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        content = os.read(descriptor, _USUAL_BYTES)
        if len(content) == _USUAL_BYTES:
            content += os.read(descriptor, hook_files.MAX_RECORD_BYTES)
        return content
    finally:
        os.close(descriptor)


def _broke(error: Exception) -> FormatError:
    return FormatError(f"it broke the agent with {type(error).__name__}")
