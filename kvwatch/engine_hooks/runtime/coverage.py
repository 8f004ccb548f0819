"""Decides which checks one rank can run, and names the reason for each that it cannot."""

from collections.abc import Callable
from dataclasses import dataclass

from kvwatch.core.reports import ACTIVE, UNKNOWN_VERSION, Check
from kvwatch.engine_hooks.runtime.settings import OFF, Settings

MISSING_HOOK, HOOK_ERROR = "hook_not_attached", "hook_error"


@dataclass(frozen=True, kw_only=True)
class Transport:
    """How a rank of a prefill or decode node moves KV."""

    is_followed: bool
    known_pool: bool
    # Its stages agree on requests before the hooks can vote.
    pipelined: bool
    # Each rank holds only some of a request's positions or layers.
    split: bool


@dataclass(frozen=True, kw_only=True)
class Coverage:
    """In each list of obstacles, the first that applies is the reason."""

    role: str
    known_version: bool
    settings: Settings
    # Whether a hook that the check needs did not attach.
    lacks_hook: Callable[[Check], bool]

    def of_hooks(self, check: Check) -> str:
        return MISSING_HOOK if self.lacks_hook(check) else ACTIVE

    def of_handoffs(self, transport: Transport | None) -> dict[Check, str]:
        if transport is None:
            return {Check.LENGTH: "no_handoff", Check.CHECKSUM: "no_handoff"}
        length = [(not self.known_version, UNKNOWN_VERSION), self._unhooked(Check.LENGTH)]
        pool = (not transport.known_pool, "unknown_pool")
        obstacles = {
            Check.LENGTH: length,
            Check.CHECKSUM: [
                *length,
                (not transport.is_followed, "unsupported_transport"),
                (transport.split, "unsupported_parallelism"),
                self._unhooked(Check.CHECKSUM),
                (self.settings.checksum == OFF, "checksum_off"),
                pool,
            ],
        }
        if self.role == "decode":
            obstacles[Check.FAKE_TRANSFER] = [*length, self._unhooked(Check.FAKE_TRANSFER), pool]
            obstacles[Check.HANDOFF_BLOCKING] = [(transport.pipelined, "pipeline_parallelism")]
        return {check: _first(*reasons) for check, reasons in obstacles.items()}

    def of_ledger(self, length: str, obstacle: str | None) -> str:
        """`length` is that check's coverage, and `obstacle` comes of the engine's options."""
        return _first(
            (not self.settings.ledger, "ledger_off"),
            (not self.known_version, UNKNOWN_VERSION),
            (obstacle is not None, str(obstacle)),
            self._unhooked(Check.OWNERSHIP),
            # Decode learns from that check that a request's pages have been written.
            (self.role == "decode" and length != ACTIVE, length),
        )

    def _unhooked(self, check: Check) -> tuple[bool, str]:
        return self.lacks_hook(check), MISSING_HOOK


def _first(*obstacles: tuple[bool, str]) -> str:
    return next((reason for applies, reason in obstacles if applies), ACTIVE)
