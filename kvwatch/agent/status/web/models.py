"""Each model's card, and the one sentence at the top of the page."""

from dataclasses import dataclass
from typing import Any

from kvwatch.agent.model.members import LIVE
from kvwatch.agent.status import text
from kvwatch.agent.status.conditions import Condition
from kvwatch.engines import protection_text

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


def describe(now: dict[str, Any]) -> list[Card]:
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
