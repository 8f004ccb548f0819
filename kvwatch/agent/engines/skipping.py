"""Reports `blind` for a check that can run, and goes on leaving its requests out."""

from collections.abc import Callable, Iterable

from kvwatch.agent.blindness import blindness
from kvwatch.core.findings import Finding
from kvwatch.core.reports import EngineReport
from kvwatch.core.stamp import NoStamp, Unhashed
from kvwatch.core.text import printable
from kvwatch.survey import protection

PATIENCE_S = 120.0
# These leave a model partly watched, and wake nobody: prefill's own settings, of which it has
# made no secret, and kinds of request that any client can send.
_EXPECTED = {
    *(reason.name.lower() for reason in Unhashed if reason is not Unhashed.HOOK_ERROR),
    *("unknown_state", "beam_search", "streaming_session", "not_zeroed", "no_canary_key"),
}


class SkippingChecks:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._since: dict[tuple[str, str], float] = {}

    def step(self, reports: Iterable[EngineReport]) -> list[Finding]:
        """The findings' ids repeat for as long as their cause lasts."""
        now, skipping = self._clock(), {}
        for report in reports:
            for check, reason in protection.skipping(report).items():
                # A rollout brings the hooks to one node after another, in observe mode.
                is_rollout = reason == NoStamp.ABSENT.value and not report.mode.blocks
                if not (reason in _EXPECTED or is_rollout):
                    skipping[report.facts.engine, check] = (report, reason)
        self._since = {key: self._since.get(key, now) for key in skipping}
        return [
            blindness(
                f"{engine} {report.started} {check} {reason}",
                printable(f"the {check} check skips its requests: {reason}"),
                report,
            )
            for (engine, check), (report, reason) in skipping.items()
            if now - self._since[engine, check] >= PATIENCE_S
        ]
