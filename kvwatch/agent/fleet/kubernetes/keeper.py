"""The one agent that ends the Leases that have run out, as etcd does by itself.

If every agent watched every Lease, the API server's work would grow with the square of the fleet.
So only the keeper lists them, and the others hear of a lost node when its keys go.

The keeper writes one key at a steady beat. When that stops, another agent takes the key over. The
beat also reaches every watch, which can so tell a quiet fleet from a dead connection. Two keepers
at once do no harm, as each deletes only a version that it has itself seen run out.
"""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass

from kvwatch.agent.fleet import rpc
from kvwatch.agent.fleet.cache import Cache
from kvwatch.agent.fleet.kubernetes.failures import Failures
from kvwatch.agent.fleet.kubernetes.store import KubernetesStore, Renewal
from kvwatch.agent.fleet.store import StoreError
from kvwatch.agent.model.node import Node, new_id
from kvwatch.agent.model.wire import Record

KEY = "keeper"
# In beats. Each agent draws its own wait, so that few try at once.
_TAKE_OVER_AFTER = (1.75, 2.75)
# In beats, as that list fetches every answer.
_ANSWERS_EVERY = 5
_MOST_FAILURES = 3


class Beat(Record):
    node: str
    # New with each run of an agent.
    run: str
    # A write that changes nothing reaches no watch.
    count: int


@dataclass(eq=False)
class Keeper:
    store: KubernetesStore
    cache: Cache
    node: Node
    beat_s: float
    clock: Callable[[], float] = time.monotonic

    def __post_init__(self) -> None:
        self._run = new_id()
        # The last beat's revision, and when the next is due from this agent.
        self._revision, self._due = 0, float("-inf")
        # When each Lease was first seen as it now is. No other node's clock has a say.
        self._unchanged_since: dict[Renewal, float] = {}
        # Since when no sweep has failed, and when answers are next looked for.
        self._sweeping_since, self._answers_due = 0.0, float("-inf")
        self._of_leases = Failures(
            "the keeper cannot end Leases, so a dead node may look alive", _MOST_FAILURES
        )
        self._of_answers = Failures(
            "the keeper cannot delete old answers, which use up the quota", _MOST_FAILURES
        )

    @property
    def problem(self) -> str | None:
        return self._of_leases.problem or self._of_answers.problem

    @property
    def is_keeping(self) -> bool:
        beat = self.cache.read(KEY, Beat)
        return bool(beat and beat.run == self._run)

    def step(self) -> None:
        try:
            if self.cache.problem:
                raise StoreError(self.cache.problem)
            if self._beat():
                try:
                    self._sweep()
                except StoreError as error:
                    self._of_leases.add(error)
                    raise
            elif not self.is_keeping:
                self._unchanged_since = {}
                self._of_leases.clear()
        except StoreError:
            # Others may have been as unable to renew, so each gets a whole lease's time again.
            self._unchanged_since = {}
            self._schedule()

    def sweep_answers(self) -> None:
        """Those that an asker left behind. It may take longer than a beat."""
        if not self.is_keeping:
            self._of_answers.clear()
        elif self.clock() >= self._answers_due:
            self._answers_due = self.clock() + _ANSWERS_EVERY * self.beat_s
            try:
                self.store.delete_answers_without(rpc.FOLDER)
                self.store.tidy()
                self._of_answers.clear()
            except StoreError as error:
                self._of_answers.add(error)

    def _beat(self) -> bool:
        """Returns whether this agent has just written one."""
        entry = self.cache.entry(KEY)
        revision = entry.revision if entry else 0
        if revision != self._revision:
            self._schedule()
        if self.clock() < self._due:
            return False
        last = self.cache.read(KEY, Beat)
        beat = Beat(node=self.node.name, run=self._run, count=last.count + 1 if last else 0)
        is_written = self.cache.swap(KEY, revision, beat)
        self._schedule()
        return is_written

    def _schedule(self) -> None:
        entry = self.cache.entry(KEY)
        beats = 1 if self.is_keeping else random.uniform(*_TAKE_OVER_AFTER)
        self._revision = entry.revision if entry else 0
        self._due = self.clock() + beats * self.beat_s

    def _sweep(self) -> None:
        # Keys first: a Lease is made before its keys, so one that the list then lacks has ended.
        entries = map(self.cache.entry, self.cache.under(""))
        in_use = {entry.lease for entry in entries if entry and entry.lease}
        asked = self.clock()
        renewals = self.store.renewals()
        answered, known = self.clock(), self._unchanged_since
        if not known:
            self._sweeping_since = answered
        since = self._unchanged_since = {last: known.get(last, answered) for last in renewals}
        # After a mass failure there is more to do than fits between two beats.
        for lease in in_use - {last.lease for last in renewals}:
            if self.clock() < self._due:
                self.store.delete_keys_of(lease)
        for last in renewals:
            has_run_out = asked - since[last] >= last.seconds
            if has_run_out and self.clock() < self._due and self.store.expire(last):
                self.store.delete_keys_of(last.lease)
        # After a failure no Lease is due for a while, so until then a sweep proves nothing.
        if all(asked - self._sweeping_since >= last.seconds for last in renewals):
            self._of_leases.clear()
