"""Tells the other agents how this one's rounds have gone, and reports what none has probed."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

from kvwatch.agent.checks.canary.division import Division, Share, targets_of
from kvwatch.agent.checks.canary.targets import Targets, names_of
from kvwatch.agent.checks.canary.timetable import LaneSchedule, Size, Timetable
from kvwatch.agent.checks.canary.waits import Overdue, Waits
from kvwatch.agent.config.sections import CanaryConfig
from kvwatch.agent.model.clocks import Clocks
from kvwatch.agent.model.members import LIVE, Duties, Duty, Target
from kvwatch.agent.model.node import UNKNOWN_MODEL, blind_finding
from kvwatch.canary import keys
from kvwatch.core.findings import Finding
from kvwatch.core.messages import few, printable

_EVERY_S = 5.0
_REMIND_S = 300.0
# Long enough for a rollout that changes the key.
_OTHER_KEY_FOR_S = 1800.0
_MOST_NAMED = 5


def duty(config: CanaryConfig, share: Share, timetable: Timetable) -> Duty:
    # Target -> each of its data-parallel ranks -> the lanes through that.
    through: dict[tuple[str, ...], dict[int | None, list[LaneSchedule]]] = {}
    endpoints = set()
    for lane in share.lanes:
        passed = [(names_of(node.engine), node.rank) for node in lane.nodes]
        if not lane.pinned:
            endpoints.add(targets_of(lane)[0])
            passed = [(targets_of(lane)[0], None)]
        for names, rank in passed:
            through.setdefault(names, {}).setdefault(rank, []).append(timetable.lanes[lane.name])
    targets = []
    for names, ranks in through.items():
        concluded, setbacks = {}, {}
        for size in (Size.SHORT, Size.LONG):
            slots = [[standing.slots[size] for standing in rank] for rank in ranks.values()]
            if at := min(max(slot.concluded or 0 for slot in rank) for rank in slots):
                concluded[size.value] = at
            if why := next((slot.detail for rank in slots for slot in rank if slot.detail), None):
                setbacks[size.value] = printable(why, 300)
        targets.append(
            Target(
                names=names, is_endpoint=names in endpoints, concluded=concluded, setbacks=setbacks
            )
        )
    return Duty(
        holds_claim=share.holds_claim,
        deadline_s={size.value: timetable.deadline_s(config, size) for size in Size},
        targets=tuple(targets),
    )


@dataclass
class OverdueMonitor:
    targets: Targets
    division: Division
    node_id: str
    report: Callable[[Finding], None]
    clocks: Clocks

    def __post_init__(self) -> None:
        self.waits = Waits(self.targets.folder.private / "canary-waits.json", self.clocks)
        self._fleet = self.targets.fleet
        self._lock = threading.Lock()
        self._counted = float("-inf")
        self._other_key_since: dict[str, float] = {}

    def step(self, own: Duties) -> None:
        if self.targets.discovery.latest is None or not self._lock.acquire(blocking=False):
            return
        try:
            if self.clocks.awake() - self._counted >= _EVERY_S:
                self._counted = self.clocks.awake()
                self._report_overdue(own)
                self._compare_keys(own)
        finally:
            self._lock.release()

    def _report_overdue(self, own: Duties) -> None:
        told = {p.member.id: p.member.canary for p in self._fleet.peers() if p.member.canary}
        serving = self.targets.serving()
        left = {m: self.division.left_to_the_holder(m) for m in {each.model for each in serving}}
        serving = [each for each in serving if each.label not in left[each.model]]
        by_model: dict[str, dict[str, Overdue]] = {}
        for late in self.waits.count(
            self.targets.config.canary, serving, told | {self.node_id: own}
        ):
            by_model.setdefault(late.model, {}).setdefault(late.label, late)
        for model, overdue in by_model.items():
            first, names = next(iter(overdue.values())), few(list(overdue), _MOST_NAMED)
            why = first.why
            if self._fleet.problem:
                store = self._fleet.store_name
                why = f"without {store} this agent runs none, and hears of no other's"
            self._blind(
                "canary",
                model,
                f"no {first.size.value} canary round on {names} is known to have reached a verdict"
                f" for {first.waited_s / 60:.0f} minutes: {why}",
            )

    def _compare_keys(self, own: Duties) -> None:
        now, since = self.clocks.awake(), self._other_key_since
        members = (p.member for p in self._fleet.peers() if p.state == LIVE)
        self._other_key_since = {
            member.name: since.get(member.name, now)
            for member in (members if own.key_id and not self._fleet.problem else ())
            if member.canary and member.canary.key_id not in (None, own.key_id)
        }
        if names := [n for n, at in self._other_key_since.items() if now - at >= _OTHER_KEY_FOR_S]:
            self._blind(
                "canary key",
                UNKNOWN_MODEL,
                f"the canary key differs from that of {', '.join(sorted(names)[:_MOST_NAMED])}, so"
                " an enable cannot verify both nodes' engines and the tripwire misses markers: give"
                f" every agent the same {keys.VARIABLE} or canary.key_file, or give none any",
            )

    def _blind(self, topic: str, model: str, detail: str) -> None:
        """The finding repeats, under ids that follow from the time, for as long as this lasts."""
        identity = f"{topic} {self.node_id} {model} {self.clocks.steady() // _REMIND_S}"
        self.report(blind_finding(identity, detail, model=model))
