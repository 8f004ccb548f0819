"""What a leg of the soak measured, and whether that is good enough."""

import collections
from dataclasses import dataclass

from tests.soak.crowd import ABORTED, COMPLETED, FAILED

LEAST_VERIFIED = 0.99
# Restarts end the requests in flight. Many more failures would mean an engine in trouble.
MOST_FAILED = 0.01
# From the second quarter of the stretch without restarts to its last.
MOST_GROWTH = 0.02
_FATES, _TIERS = ("accepted", "rejected"), ("host", "storage")


@dataclass(frozen=True, kw_only=True)
class Result:
    name: str
    sglang: str
    single_node: bool
    minutes: float
    # Shape and outcome -> requests.
    outcomes: collections.Counter
    # Completed, as the clients count them: a request for three samples has three.
    answers: int
    # The hooks' counts by outcome. Those of the canary's and of aborted requests are among them.
    checked: collections.Counter
    ownership: collections.Counter
    # Of loads from the host and of fetches from storage, on either role.
    loads: collections.Counter
    tokens: collections.Counter
    speculates: bool
    has_tiers: bool
    retractions: int
    mid_transfer_aborts: int
    flushes: int
    restarts: int
    rounds: dict
    findings: list
    # How often the engine logged that it had freed pages without an acknowledgement.
    releases_timed_out: int
    disabled: bool
    megabytes: dict

    def count(self, outcome=None):
        return sum(n for (_, ended), n in self.outcomes.items() if outcome in (None, ended))

    @property
    def verified(self):
        """At least this share: each check that was not passed is laid to a completed answer."""
        checks = [self.checked] if self.single_node else [self.checked, self.ownership]
        unverified = sum(check.total() - check["verified"] for check in (*checks, self.loads))
        at_most = min(check["verified"] for check in checks)
        return min(at_most, self.answers - unverified) / max(self.answers, 1)

    def shortfalls(self):
        for (kind, detail), times in self.false_findings().items():
            yield f"{times} findings of {kind}: {detail}"
        if self.disabled:
            yield "the model was disabled"
        if self.verified < LEAST_VERIFIED:
            counts = (self.checked, self.ownership, self.loads)
            yield f"only {self.verified:.2%} verified: {counts}"
        if self.count(FAILED) > MOST_FAILED * self.count():
            yield f"{self.count(FAILED)} requests failed"
        for name, (before, after) in self.megabytes.items():
            if after > before * (1 + MOST_GROWTH):
                yield f"the {name} grew from {before:.1f} MB to {after:.1f} MB"
        happened = {
            "retraction": self.retractions,
            "abort in mid-transfer": self.mid_transfer_aborts or self.single_node,
            **{f"{fate} draft": self.tokens[fate] or not self.speculates for fate in _FATES},
            **{f"hit from {tier}": self.tokens[tier] or not self.has_tiers for tier in _TIERS},
            "canary round": sum(self.rounds.values()),
            "measurement of memory": self.megabytes,
            **{
                f"completed request of the shape {shape}": self.outcomes[shape, COMPLETED]
                for shape, _ in self.outcomes
            },
        }
        yield from (f"there was no {what}" for what, did in happened.items() if not did)

    def column(self):
        def memory(process):
            sizes = [size for name, size in self.megabytes.items() if name.endswith(process)]
            return ", ".join(f"{before:.1f} to {after:.1f}" for before, after in sizes)

        true = collections.Counter(f["kind"] for f in self.findings if self._is_true(f))
        return {
            "Requests": f"{self.count():,}",
            **{o.title(): f"{self.count(o):,}" for o in (COMPLETED, ABORTED, FAILED)},
            "False findings": self.false_findings().total(),
            "True findings": ", ".join(f"{n} `{kind}`" for kind, n in true.items()) or "none",
            "Verified": f"{self.verified:.2%}",
            "Retractions": f"{self.retractions:,}",
            "Aborts in mid-transfer": "" if self.single_node else self.mid_transfer_aborts,
            "Draft tokens accepted, rejected": self._tokens(_FATES) if self.speculates else "",
            "Tokens from host, storage": self._tokens(_TIERS) if self.has_tiers else "",
            "Flushes, restarts": f"{self.flushes}, {self.restarts}",
            "Canary rounds": ", ".join(f"{n} {verdict}" for verdict, n in self.rounds.items()),
            "Agent, MB": memory("agent"),
            "Schedulers, MB": memory("scheduler"),
            "HTTP servers, MB": memory("server"),
            "Minutes": f"{self.minutes:.0f}",
        }

    def _tokens(self, kinds):
        return "; ".join(f"{self.tokens[kind]:,}" for kind in kinds)

    def false_findings(self):
        false = (finding for finding in self.findings if not self._is_true(finding))
        return collections.Counter((finding["kind"], finding["detail"]) for finding in false)

    def _is_true(self, finding):
        """Two are known to be, on evidence that does not come from kvwatch."""
        if finding["kind"] == "unsafe_release":
            reported = sum(other["kind"] == "unsafe_release" for other in self.findings)
            return reported <= self.releases_timed_out
        # This version has the bug of the incident.
        return self.sglang == "0.5.19" and finding["detail"].startswith("over_length_fix:")
