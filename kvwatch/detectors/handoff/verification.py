"""Takes one handoff from "the transport says it is done" to a verdict, in two polls at most."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from kvwatch.core import stamp as wire
from kvwatch.core.findings import Kind
from kvwatch.core.reports import FAILED, LAYOUT_DIFFERS, OLDER_PEER, PASSED, Check
from kvwatch.core.stamp import Checksum, NoStamp, Stamp, Unhashed
from kvwatch.detectors.device import checksum
from kvwatch.detectors.device.checksum import Span
from kvwatch.detectors.handoff import rules
from kvwatch.detectors.handoff.buffers import HandoffBuffers, StateIds
from kvwatch.detectors.handoff.metadata import Metadata
from kvwatch.detectors.handoff.parts import Part, Whole
from kvwatch.detectors.handoff.rules import Reservation
from kvwatch.detectors.interface import GRACE_S, Ids, Violation

# The engine's own time-out no longer applies once the transport has reported success.
DEVICE_DEADLINE_S = 30.0
DEVICE_TIMEOUT = "device_timeout"
ABORTED = Unhashed.ABORTED.name.lower()
_SPLIT = Unhashed.UNSUPPORTED_PARALLELISM.name.lower()
_UNKNOWN_STATE = "unknown_state"
_FIRST_RETRY_S = 0.005
# How long the first poll of a checksum, and the second, wait for it. Each that comes back without
# it costs the request a whole pass of the scheduler.
PATIENCE_S = (0.0005, 0.05)


@dataclass(frozen=True)
class Destinations:
    """The page ids that decode offered to prefill."""

    kv: Ids
    state: StateIds
    is_on_host: bool = False
    # What each of several senders has said of its part, by its rank.
    parts: dict[int, Part] = field(default_factory=dict)


@dataclass(frozen=True)
class VerificationResult:
    outcomes: dict[Check, str]
    stamp: Stamp | None = None
    violation: Violation | None = None
    counts: dict[str, int] = field(default_factory=dict)

    @property
    def is_provisional(self) -> bool:
        return bool(self.stamp and self.stamp.is_provisional)

    @property
    def missing_tokens(self) -> int:
        """A caller's mispairing leaves none, or a later hit on its pages would trip the switch."""
        is_short = self.violation and self.violation.kind is Kind.UNWRITTEN_PAGES
        if self.is_provisional or not is_short:
            return 0
        return self.counts["reserved_tokens"] - self.counts["written_tokens"]


@dataclass
class _Comparison:
    sent: Checksum
    spans: list[Span]
    job: checksum.ChecksumJob | None = None
    began: float = 0.0
    next_read: float = 0.0
    patience_s: Iterator[float] = field(default_factory=lambda: iter(PATIENCE_S))


class Verification:
    def __init__(
        self,
        reservation: Reservation,
        source: tuple[HandoffBuffers, Destinations] | str,
        now: float,
        *,
        expects_stamp: bool,
        grace_s: float = GRACE_S,
        parts: Whole | None = None,
    ) -> None:
        """`source` says where the received bytes lie, or why they cannot be hashed."""
        self.reservation = reservation
        self._source = source
        self._parts = parts
        self._expects_stamp = expects_stamp
        self._began = now
        self._settled = now + grace_s
        self._stamp: Stamp | None = None
        self._has_unknown_state = False
        self._outcomes: dict[Check, str] = {}
        self._comparisons: dict[Check, _Comparison] = {}

    def advance(
        self, row: Sequence[int], now: float, metadata: Metadata | None = None
    ) -> VerificationResult | None:
        """`row` is the handoff's id as received, then the stamp. None means: ask again."""
        if self._stamp is None and (verdict := self._read(row, now)):
            return verdict
        if self._stamp is None:
            return None
        if metadata and not metadata.is_bound:
            self._outcomes = {
                check: OLDER_PEER if outcome == LAYOUT_DIFFERS else outcome
                for check, outcome in self._outcomes.items()
            } | {Check.METADATA: OLDER_PEER}
        elif metadata:
            if found := metadata.violation(self.reservation.handoff_id, self.reservation.senders):
                return None if now < self._settled else self._fail(Check.METADATA, found)
            self._outcomes[Check.METADATA] = PASSED
        return self._compare(self._stamp, now)

    def _read(self, row: Sequence[int], now: float) -> VerificationResult | None:
        patient = now < self._settled
        if violation := rules.other_request(self.reservation, row[0]):
            return None if patient else self._fail(Check.LENGTH, violation)
        stamp = wire.decode(row[0], row[1:])
        if isinstance(stamp, NoStamp):
            landing = stamp is NoStamp.TORN or (stamp is NoStamp.ABSENT and self._expects_stamp)
            if patient and landing:
                return None
            return VerificationResult({Check.LENGTH: stamp.value, Check.CHECKSUM: stamp.value})
        length = PASSED
        if not self._parts or stamp.kv or stamp.unhashed is Unhashed.ABORTED:
            self._parts = None
        elif self._parts.is_of(stamp):
            stamp = self._parts.complete(stamp, self.reservation.page_size)
        else:
            self._parts, length = None, _SPLIT
        self._stamp = stamp
        for rule in rules.STAMP_RULES:
            if violation := rule(self.reservation, stamp):
                return self._fail(Check.LENGTH, violation)
        self._outcomes[Check.LENGTH] = length
        self._plan(stamp)
        return None

    def _plan(self, stamp: Stamp) -> None:
        if isinstance(self._source, str):
            self._outcomes[Check.CHECKSUM] = self._source
            return
        buffers, offered = self._source
        if stamp.kv and self._parts:
            self._expect(
                Check.CHECKSUM, stamp.kv, *self._parts.kv_spans(buffers, stamp, offered.kv)
            )
        elif stamp.kv:
            self._expect(Check.CHECKSUM, stamp.kv, buffers.kv_layout, [buffers.kv_span(offered.kv)])
        else:
            self._outcomes[Check.CHECKSUM] = (stamp.unhashed or Unhashed.HOOK_ERROR).name.lower()
        if stamp.state and stamp.kv and self._parts:
            self._expect(
                Check.STATE_CHECKSUM, stamp.state, *Whole.state_spans(buffers, offered.state)
            )
        elif stamp.state:
            spans = buffers.state_spans(offered.state)
            self._expect(Check.STATE_CHECKSUM, stamp.state, buffers.state_layout(spans), spans)
        elif buffers.has_state and (stamp.kv or stamp.unhashed is Unhashed.NO_KV_BUFFERS):
            is_sliced = self._parts and buffers.states and stamp.kv
            self._outcomes[Check.STATE_CHECKSUM] = _SPLIT if is_sliced else _UNKNOWN_STATE
        self._has_unknown_state = buffers.has_unknown_state

    def _expect(self, check: Check, sent: Checksum, layout: int, spans: list[Span]) -> None:
        if sent.layout == layout:
            self._comparisons[check] = _Comparison(sent, spans)
        else:
            self._outcomes[check] = LAYOUT_DIFFERS

    def _compare(self, stamp: Stamp, now: float) -> VerificationResult | None:
        for check, comparison in list(self._comparisons.items()):
            total = self._poll(comparison, stamp, now)
            if total is None:
                if not (comparison.job and now > comparison.began + DEVICE_DEADLINE_S):
                    continue
                outcome = DEVICE_TIMEOUT
            elif violation := rules.other_bytes(
                comparison.sent, checksum.finish(comparison.sent.layout, total)
            ):
                if comparison.began >= self._settled:
                    return self._fail(check, violation)
                pause = max(_FIRST_RETRY_S, now - self._began)
                comparison.job, comparison.next_read = None, min(now + pause, self._settled)
                continue
            else:
                is_whole = check is Check.CHECKSUM or not self._has_unknown_state
                outcome = PASSED if is_whole else _UNKNOWN_STATE
            self._outcomes[check] = outcome
            del self._comparisons[check]
        return None if self._comparisons else self._verdict(None)

    def _poll(self, comparison: _Comparison, stamp: Stamp, now: float) -> int | None:
        """A stream that is held up costs the scheduler one wait, and not one for each handoff."""
        assert not isinstance(self._source, str)
        buffers = self._source[0]
        if comparison.job is None:
            if now < comparison.next_read:
                return None
            comparison.job = buffers.checksum(comparison.spans, stamp.prompt, full=stamp.full)
            comparison.began = now
        patience_s, in_vain_s = next(comparison.patience_s, 0), buffers.waited_in_vain_s
        total = comparison.job.poll(patience_s if patience_s > in_vain_s else 0)
        buffers.waited_in_vain_s = max(patience_s, in_vain_s) if total is None else 0
        return total

    def _fail(self, check: Check, violation: Violation) -> VerificationResult:
        violation = rules.reattribute(violation, self.reservation, self._stamp)
        # What a caller can cause must not move the series that alerts are written against.
        if violation.kind is not Kind.MISPAIRED_REQUEST:
            self._outcomes[check] = FAILED
        elif self._stamp and (abort := rules.aborted(self.reservation, self._stamp)):
            self._outcomes[check], violation = ABORTED, abort
        else:
            self._outcomes[check] = violation.kind.value
        return self._verdict(violation)

    def _verdict(self, violation: Violation | None) -> VerificationResult:
        counts = rules.measure(self.reservation, self._stamp) if self._stamp else {}
        return VerificationResult(self._outcomes, self._stamp, violation, counts)
