"""The one place that decides what a finding leads to."""

import collections
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum

from kvwatch.core.control import Mode
from kvwatch.core.findings import CROSS_REQUEST, Finding, Kind


class Response(str, Enum):
    DISABLE = "disable"
    REMOVE_NODE = "remove_node"
    PAGE = "page"
    WARN = "warn"


DEFAULT_RESPONSES = (
    dict.fromkeys(Kind, Response.PAGE)
    | dict.fromkeys(CROSS_REQUEST, Response.DISABLE)
    | dict.fromkeys([Kind.UNSAFE_RELEASE, Kind.MISPAIRED_REQUEST], Response.WARN)
)
LEAK = "leak"
CORRUPT_REQUESTS = 3
CORRUPT_WINDOW_S = 600.0


@dataclass(frozen=True)
class Decision:
    mode: Mode
    action: Response
    # Recorded in every mode, so that a rollout can see what the next step would do.
    action_if_enforced: Response


def problem_class(kind: Kind) -> str:
    """Findings of one class on one model are one incident."""
    return LEAK if kind in CROSS_REQUEST else kind.value


class Policy:
    def __init__(self) -> None:
        # Model -> reporting rank -> prompt -> when it last arrived corrupt.
        self._corrupt: dict[str, dict[object, dict[str, float]]] = collections.defaultdict(dict)

    def decide(self, finding: Finding, mode: Mode, chosen: Mapping[Kind, Response]) -> Decision:
        enforced = chosen.get(finding.kind) or DEFAULT_RESPONSES[finding.kind]
        corrupt = finding.kind is Kind.CHECKSUM_MISMATCH and enforced is Response.PAGE
        if corrupt and self._keeps_corrupting(finding):
            enforced = Response.REMOVE_NODE
        contained = mode is Mode.BLOCK and finding.blocked and enforced is Response.DISABLE
        watching = mode is Mode.OBSERVE and enforced in (Response.DISABLE, Response.REMOVE_NODE)
        return Decision(mode, Response.PAGE if contained or watching else enforced, enforced)

    def forget(self, model: str) -> None:
        """A model that was enabled starts with a clean record."""
        self._corrupt.pop(model, None)

    def _keeps_corrupting(self, finding: Finding) -> bool:
        """Counts prompts per rank, so that neither retries nor ranks multiply one request."""
        ranks, rank = self._corrupt[finding.model], (finding.engine, finding.rank)
        seen = ranks.get(rank, {}) | {finding.prompt_key or finding.id: finding.time}
        # The times are the engine's, as findings may have waited. Its clock may have been set back.
        recent = [(k, at) for k, at in seen.items() if abs(finding.time - at) <= CORRUPT_WINDOW_S]
        ranks[rank] = dict(sorted(recent, key=lambda item: item[1])[-CORRUPT_REQUESTS:])
        return len(recent) >= CORRUPT_REQUESTS
