"""Decides which checks one rank can run, and names the reason for each that it cannot."""

from collections.abc import Mapping

from kvwatch.core.reports import ACTIVE, UNKNOWN_VERSION, Check
from kvwatch.engine_hooks.compat.transports import FOLLOWED, Transport

MISSING_HOOK = "hook_not_attached"

_NEEDS = {
    ("any", Check.LATCH): ("pull", "abort", "admit"),
    ("prefill", Check.LENGTH): ("arrive", "reject", "create_sender", "prepare_chunk"),
    ("prefill", Check.CHECKSUM): ("queue_chunk", "take_chunk", "send_pages", "send_row"),
    ("decode", Check.LENGTH): ("arrive", "reject", "reserve", "gate"),
    ("decode", Check.CHECKSUM): ("offer",),
    ("decode", Check.FAKE_TRANSFER): ("offer_fake",),
}
_LEDGER_NEEDS = (
    *("arrive", "launch", "result", "idle", "stream", "release", "restore"),
    *("allocate", "free", "clear", "cache"),
)


def assess(
    role: str,
    transport: Transport | None,
    hooks: Mapping[str, bool],
    *,
    known_version: bool,
    checksum_on: bool,
) -> dict[Check, str]:
    def hooked(role: str, check: Check) -> bool:
        return all(hooks.get(hook) for hook in _NEEDS[role, check])

    coverage = {Check.LATCH: ACTIVE if hooked("any", Check.LATCH) else MISSING_HOOK}
    if transport is None:
        return coverage | {Check.LENGTH: "no_handoff", Check.CHECKSUM: "no_handoff"}

    # In each list, the first obstacle that applies is the reason.
    length = [(not known_version, UNKNOWN_VERSION), (not hooked(role, Check.LENGTH), MISSING_HOOK)]
    pool = [(not transport.known_pool, "unknown_pool")]
    obstacles = {
        Check.LENGTH: length,
        Check.CHECKSUM: [
            *length,
            (transport.backend not in FOLLOWED, "unsupported_transport"),
            (transport.split, "unsupported_parallelism"),
            (not hooked(role, Check.CHECKSUM), MISSING_HOOK),
            (not checksum_on, "checksum_off"),
            *pool,
        ],
    }
    if role == "decode":
        unhooked = (not hooked(role, Check.FAKE_TRANSFER), MISSING_HOOK)
        obstacles[Check.FAKE_TRANSFER] = [*length, unhooked, *pool]
        obstacles[Check.HANDOFF_BLOCKING] = [(transport.pipelined, "pipeline_parallelism")]
    for check, reasons in obstacles.items():
        coverage[check] = next((reason for applies, reason in reasons if applies), ACTIVE)
    return coverage


def assess_ledger(
    checks: Mapping[Check, str],
    role: str,
    obstacle: str | None,
    hooks: Mapping[str, bool],
    *,
    known_version: bool,
    ledger_on: bool,
) -> str:
    """`checks` is what `assess` gave, and `obstacle` what the engine's options put in the way."""
    # Decode learns from the gate that a request's pages have been written.
    gate = checks[Check.LENGTH] if role == "decode" else ACTIVE
    hooked = all(map(hooks.get, _LEDGER_NEEDS)) and hooks.get("start_restore", True)
    reasons = [
        (not ledger_on, "ledger_off"),
        (not known_version, UNKNOWN_VERSION),
        (obstacle is not None, str(obstacle)),
        (not hooked, MISSING_HOOK),
        (gate != ACTIVE, gate),
    ]
    return next((reason for applies, reason in reasons if applies), ACTIVE)
