"""The cases of handoff.pml, which explains each setting and claim."""

from spec.spin import Settings
from spec.verdicts import Case, Verdict, fails, holds

# The code's own period. Most cases take a short one, which has far fewer states.
SWEEP_EVERY_STEPS = 32
SWEEP_ROUNDS = 2
# What the event `expire` stands for.
WATCH_S = 60.0

DEFAULTS: Settings = {
    "stubs": False,
    "loses": False,
    "aborts": "NEVER",
    "overtakes": False,
    "extent": "WHOLE_PAGE",
    "windows": "ANY_TIME",
    "expires": "AFTER_WRITES",
    "aligned": False,
    "stalls": False,
    "mode": "ENFORCE",
    "checksum": "SAMPLED",
    "stamps": "DIGEST",
    "every": 2,
    "watches": True,
    "tracks": True,
    "claims": 0,
    "limit": 0,
}

_HARMFUL = fails("CLEAN", mode="OFF")
_LEAKS = Verdict("leaks", fails("CLEAN"))
_SAFE = Verdict("safe", holds("CLEAN"))
_QUIET = Verdict("safe, no finding", holds("CLEAN|QUIET"))
_SPARED = Verdict("safe, only a warning", holds("CLEAN|SPARED"), fails("QUIET"))
_PREVENTED = Verdict("prevented", _HARMFUL, holds("CLEAN"))
_NEEDLESS = Verdict("prevented, with a finding", _HARMFUL, holds("CLEAN"), fails("SPARED"))
_REPORTED = Verdict("reported, not stopped", holds("REPORTED"), fails("STOPPED"))
_MISSED = Verdict("missed", fails("REPORTED"))
_PREVENTED_AND_WARNED = Verdict("prevented, after a warning", _HARMFUL, holds("CLEAN|WARNED"))
_UNWARNED = Verdict("missed, with no warning", fails("REPORTED"), fails("WARNED"))
_PREVENTED_UNWARNED = Verdict(
    "prevented, with no warning", _HARMFUL, holds("CLEAN"), fails("WARNED")
)
# Without the hooks there is no look for a write to follow, so the harm is shown at any time.
_PREVENTED_ONCE_SEEN = Verdict(
    "prevented", fails("CLEAN", mode="OFF", windows="ANY_TIME"), holds("CLEAN"), fails("SPARED")
)


def _detected(every: int) -> Verdict:
    tokens = every * SWEEP_ROUNDS
    return Verdict(
        f"detected within {tokens} tokens, not {tokens - 1}",
        _HARMFUL,
        holds("BOUNDED|REPORTED", limit=tokens),
        # One run is enough, and is found sooner among fewer.
        fails("BOUNDED", limit=tokens - 1, windows="DECODING", stalls=True),
    )


def _case(title: str, verdict: Verdict, **settings: int | str) -> Case:
    return Case(title, verdict, {**DEFAULTS, **settings})


def _race(title: str, verdict: Verdict, **settings: int | str) -> Case:
    return _case(title, verdict, aborts="OR_TIMEOUT", **settings)


def _late(window: str, title: str, verdict: Verdict, **settings: int | str) -> Case:
    return _race(title, verdict, windows=f"HARMLESS|{window}", **settings)


def _unwatched(window: str, title: str, verdict: Verdict, **settings: int | str) -> Case:
    """Whatever the reason that the watch does not cover a write, these guards are left."""
    return _late(window, title, verdict, watches=False, **settings)


CASES = [
    _case("unguarded: rejected stub", _LEAKS, mode="OFF", stubs=True),
    _case("unguarded: abort, pages freed at once", _LEAKS, mode="OFF", aborts="AT_ONCE"),
    _case("unguarded: abort, freed at the time-out", _LEAKS, mode="OFF", aborts="OR_TIMEOUT"),
    _case("unguarded: abort, freed when acknowledged", _SAFE, mode="OFF", aborts="ON_ACK"),
    _case("healthy, with acknowledged aborts", _QUIET, aborts="ON_ACK"),
    _case("  checksums off", _QUIET, aborts="ON_ACK", checksum="OFF"),
    _case("  prefill without hooks", _QUIET, aborts="ON_ACK", stamps="NOTHING"),
    _case("rejected stub", _PREVENTED, stubs=True),
    _case("  checksums off", _PREVENTED, stubs=True, checksum="OFF"),
    _case("  observe mode", _REPORTED, stubs=True, mode="OBSERVE"),
    _case("  prefill without hooks", _MISSED, stubs=True, stamps="NOTHING"),
    _case(
        '"done" up to 2 s ahead of the bytes',
        Verdict("prevented, no finding", _HARMFUL, holds("CLEAN|QUIET")),
        overtakes="WITHIN_GRACE",
    ),
    _case("  further ahead", _NEEDLESS, overtakes="BEYOND_GRACE", windows="HARMLESS"),
    _case("  checksums off", _MISSED, overtakes="WITHIN_GRACE", checksum="OFF"),
    _case("prefill's page is freed before it is read", _PREVENTED, loses="FREED"),
    _case("  prefill without a ledger", _MISSED, loses="FREED", tracks=False),
    _case("prefill's request is released before that", _PREVENTED, loses="RELEASED"),
    _case("  prefill without a ledger", _PREVENTED, loses="RELEASED", tracks=False),
    _race("abort race, at any moment", _PREVENTED_AND_WARNED),
    _case("  pages freed at once", _PREVENTED_AND_WARNED, aborts="AT_ONCE"),
    _race("  weakened: no watch", _MISSED, watches=False),
    _race("  observe mode", _REPORTED, mode="OBSERVE"),
    _race("  checksums off", _MISSED, checksum="OFF"),
    _race("  the watch runs out before the write", _MISSED, expires="WHENEVER"),
    _case(
        "  its acknowledgement overtook it", _UNWARNED, aborts="ON_ACK", overtakes="WITHIN_GRACE"
    ),
    _case("  the gate gave up waiting for it", _PREVENTED_UNWARNED, overtakes="BEYOND_GRACE"),
    _late("HARMLESS", "abort race, before the owner's own write", _SPARED),
    _late("HARMLESS", "  stamp without a checksum", _SPARED, stamps="COUNT"),
    _late("HARMLESS", "  a page that decoding begins", _SPARED, aligned=True),
    _late("LANDED", "abort race, before the gate's verdict", _PREVENTED),
    _late("LANDED", "  stamp without a checksum", _MISSED, stamps="COUNT"),
    _late("LANDED", "  one token", _PREVENTED, extent="ONE_TOKEN"),
    _late("LANDED", "  a few words, sampled checksum", _MISSED, extent="FEW_WORDS"),
    _late(
        "LANDED", "  a few words, full checksum", _PREVENTED, extent="FEW_WORDS", checksum="FULL"
    ),
    _late("FILLING", "abort race, in the pass that begins a page", _MISSED, aligned=True),
    _late("LANDED|WATCHED", "  at any other moment", _PREVENTED_ONCE_SEEN, aligned=True),
    _late("QUEUED", "abort race, no checksum, before the first step", _MISSED, stamps="COUNT"),
    _late("SETTLING", "  while the first look is put off", _MISSED, stamps="COUNT"),
    _late("WATCHED", "  after the first look", _PREVENTED_ONCE_SEEN, stamps="COUNT"),
    _late(
        "QUEUED|DECODING", "abort race, one token of a full page", _PREVENTED, extent="ONE_TOKEN"
    ),
    _late("FILLING", "  of a page being filled", _MISSED, extent="ONE_TOKEN"),
    _late("DECODING", "  a few words, full checksum", _MISSED, extent="FEW_WORDS", checksum="FULL"),
    _unwatched("QUEUED", "unwatched, between verdict and first step", _PREVENTED),
    _unwatched("FILLING", "unwatched, to a page being filled", _MISSED, checksum="FULL"),
    _unwatched(
        "DECODING",
        "unwatched, to a sealed page",
        _detected(SWEEP_EVERY_STEPS),
        every=SWEEP_EVERY_STEPS,
    ),
    _unwatched("DECODING", "  the request ends before the sweep", _REPORTED),
    _unwatched("DECODING", "  one token, sweep every 2", _detected(2), extent="ONE_TOKEN"),
    _unwatched(
        "DECODING", "  stamp without a checksum, sweep every 2", _detected(2), stamps="COUNT"
    ),
    _race("all that is prevented, together", _PREVENTED, stubs=True, loses="FREED"),
    _late(
        "LANDED|QUEUED|DECODING",
        "all that is not missed, sweep every 2",
        _detected(2),
        stubs=True,
        overtakes="BEYOND_GRACE",
        expires="WHENEVER",
    ),
]
