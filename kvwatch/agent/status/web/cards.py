"""The page's cards of models and engines, and the one sentence at its top."""

from dataclasses import dataclass
from typing import Any

from kvwatch.agent.inventory import inventory
from kvwatch.agent.inventory.inventory import Watched
from kvwatch.agent.model.members import LIVE
from kvwatch.agent.status import text
from kvwatch.agent.status.snapshot import Condition, Snapshot
from kvwatch.core.reports import ACTIVE, FAILED, PASSED, Gauge
from kvwatch.engines import protection, protection_text
from kvwatch.preflight.results import Status

BAD, WARN, GOOD = "bad", "warn", "good"
_TONES = dict.fromkeys(Condition, WARN) | {
    Condition.LEAKING: BAD,
    Condition.PARTLY_DISABLED: BAD,
    Condition.DISABLED: BAD,
    Condition.REFUSED: BAD,
    Condition.SERVING: GOOD,
}


@dataclass(frozen=True)
class Card:
    status: dict[str, Any]
    condition: Condition
    notes: list[str]

    @property
    def tone(self) -> str:
        return _TONES[self.condition]

    @property
    def protection(self) -> list[protection_text.Line]:
        return protection_text.lines(self.status["protection"])


@dataclass(frozen=True)
class Headline:
    tone: str
    text: str


def of_models(now: dict[str, Any]) -> list[Card]:
    cards = [Card(m, Condition(m["condition"]), text.notes(m, now)) for m in now["models"]]
    return sorted(cards, key=_gravity)


def fleet_incidents(now: dict[str, Any]) -> list[dict[str, Any]]:
    """What an agent said before it went may have ended since."""
    nodes = (now["fleet"] or {}).get("nodes", ())
    return [incident for node in nodes if node["state"] == LIVE for incident in node["incidents"]]


def headline(cards: list[Card], warnings: list[str]) -> Headline:
    if not cards:
        return Headline(WARN, "No engine is watched")
    worst = cards[0]
    alike = sum(card.status["summary"] == worst.status["summary"] for card in cards)
    text = f"{worst.status['name']} {worst.status['summary']}"
    if alike == len(cards) > 1 and worst.tone == GOOD:
        text = f"All {alike} models are serving and watched"
    elif alike > 1:
        text += f", like {alike - 1} more"
    return Headline(WARN if warnings and worst.tone == GOOD else worst.tone, text)


def _gravity(card: Card) -> tuple[bool, int]:
    """The switch remembers a model for good, and one that is long gone must not hide the rest."""
    is_gone = card.condition is Condition.NOT_SERVING and not card.status["has_engines"]
    return is_gone, list(Condition).index(card.condition)


@dataclass(frozen=True)
class CheckRow:
    name: str
    # Why some rank cannot run it, or is skipping its requests.
    obstacle: str | None
    verified: int
    failed: int
    skipped: dict[str, int]

    @property
    def has_news(self) -> bool:
        return bool(self.obstacle or self.verified or self.failed or self.skipped)


@dataclass(frozen=True)
class EngineCard:
    watched: Watched
    pool_tokens: int
    context_length: int | None
    used_tokens: int | None
    checks: list[CheckRow]

    def percent(self, tokens: int) -> str:
        longest = max(self.pool_tokens, self.context_length or 0, 1)
        return f"{100 * min(tokens, longest) / longest:.1f}%"


def of_engines(now: Snapshot) -> list[EngineCard]:
    cards = []
    for engine in (engine for model in now.models for engine in model.engines):
        facts = [report.facts for report in engine.reports]
        sized = min(facts, key=lambda rank: rank.pool_tokens) if facts else engine.surveyed
        if sized is None:  # another node's page has its sizes
            continue
        used = [r.gauges.get(Gauge.POOL_USED_TOKENS.value) for r in engine.reports]
        fullest = max((int(tokens) for tokens in used if tokens is not None), default=None)
        rows = [_row(engine, *check) for check in protection.coverage(engine.reports).items()]
        cards.append(EngineCard(engine, sized.pool_tokens, sized.context_length, fullest, rows))
    return cards


def preflight(now: Snapshot) -> dict[tuple[str, str, str, str], list[str]]:
    """Failures, then warnings, each once with the engines that share it."""
    shared: dict[tuple[str, str, str, str], list[str]] = {}
    for status in (Status.FAIL, Status.WARN):
        for result in now.preflight:
            if result.status is status:
                key = (status.value, result.check, result.detail, result.fix)
                shared.setdefault(key, []).append(result.subject)
    return shared


def _row(engine: Watched, name: str, state: str) -> CheckRow:
    outcomes: dict[str, int] = {}
    for group in inventory.groups(engine.reports):
        for outcome, count in inventory.outcomes(group, name).items():
            outcomes[outcome] = outcomes.get(outcome, 0) + count
    obstacle = None if state == ACTIVE else state
    return CheckRow(name, obstacle, outcomes.pop(PASSED, 0), outcomes.pop(FAILED, 0), outcomes)
