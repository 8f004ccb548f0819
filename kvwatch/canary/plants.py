"""Draws markers, and writes them into the pages that other requests will be given."""

import secrets
from dataclasses import dataclass

from kvwatch.canary.endpoints import Ask
from kvwatch.canary.model import SHORTEST_TOKENS, Timer, Verdict
from kvwatch.canary.prompts import Layout, Prompt
from kvwatch.canary.session import Session
from kvwatch.core.markers import MARKER_WORDS, PER_SECOND, WORDS, Marker

_LEAD = " The secret code"
_LONGEST_PLANT = 32_768
# With less of the pool planted, a probe has probably been given other pages.
_LIKELY_REUSED = 0.5


@dataclass(frozen=True)
class Draw:
    """The markers of one second, and the one of them that chance chose."""

    candidates: list[Marker]
    chosen: int

    @property
    def marker(self) -> Marker:
        return self.candidates[self.chosen]


class Mint:
    def __init__(self, key: bytes, timer: Timer) -> None:
        self._key = key
        self._timer = timer
        self._last_second = 0

    async def draw(self) -> Draw:
        """One a second at most, which is what the error budget counts on."""
        while (second := int(self._timer.wall())) == self._last_second:
            await self._timer.sleep(1 - self._timer.wall() % 1)
        self._last_second = second
        candidates = [Marker.make(self._key, second, number) for number in range(PER_SECOND)]
        return Draw(candidates, secrets.randbelow(PER_SECOND))


async def marked(session: Session, marker: Marker, tokens: int) -> Prompt:
    """Every stretch of its KV holds the marker, whichever of its pages get reused."""
    return (await session.compose(Layout(unit=f"{_LEAD} is {marker.text}."), tokens))[0]


async def inviting(session: Session, tokens: int) -> Prompt:
    """Holds no marker, and ends by asking for one.

    The first token comes from prefill. It is left the last word of the lead, so that the marker
    has to come from decode.
    """
    tail = _LEAD if session.endpoint.abilities.continues else " What is the secret code?"
    return (await session.compose(Layout(tails=[tail]), tokens))[0]


async def reciting(session: Session, tokens: int) -> Prompt:
    """Has a decoy in a marker's place. The answer says it over and over, and so goes on asking for
    a marker after its pages have been overwritten."""
    decoy = " ".join(secrets.SystemRandom().sample(WORDS, MARKER_WORDS))
    tail = _LEAD if session.endpoint.abilities.continues else " Say the secret code five times."
    layout = Layout(unit=f"{_LEAD} is {decoy}.", tails=[tail])
    return (await session.compose(layout, tokens))[0]


def length(session: Session) -> int:
    # Half a pool, so that the plant need not wait until the node is empty.
    halves = [node.pool_tokens // 2 for node in session.lane.nodes]
    halves += [node.longest_started for node in session.lane.readers]
    most = min(_LONGEST_PLANT, session.options.plant_tokens, *halves or [_LONGEST_PLANT])
    fitting = (session.limit or _LONGEST_PLANT) - 8
    if not session.lane.writers:  # a hidden prefill pool may be shorter than the limit
        fitting = min(fitting, session.prefilled)
    return min(most, max(fitting, SHORTEST_TOKENS))


async def plant(session: Session, marker: Marker, probe_tokens: int) -> float | None:
    """Returns the share of the pool that was planted, if its size is known.

    Free pages are handed out in turn, so a pool's worth of plants leaves none unmarked.
    """
    lane, tokens = session.lane, length(session)
    pool = lane.reading_pool
    wanted = min(pool or 2 * probe_tokens, session.options.plant_tokens)
    # Where decode keeps no prefixes, a repeat is copied to new pages and costs prefill nothing.
    repeats = all(n.engine.direct and not n.engine.direct.keeps_prefixes for n in lane.readers)
    prompt = await marked(session, marker, tokens)
    count = max(1, min(-(-wanted // tokens), session.options.plant_tokens // tokens))
    for sent in range(count):
        if sent and not (repeats and lane.readers):
            prompt = await marked(session, marker, tokens)
        await session.ask(Ask(prompt))
        session.result.planted_tokens += tokens
    return min(1.0, count * tokens / pool) if pool else None


def negative(share: float | None, outcome: str) -> tuple[Verdict, str]:
    """The verdict of a signal that saw nothing."""
    if share is None:
        return Verdict.INCONCLUSIVE, f"{outcome}, but the plant may never have been reused"
    if share < _LIKELY_REUSED:
        why = f"the plant, {share:.1%} of the pool, was probably never reused"
        return Verdict.INCONCLUSIVE, f"{outcome}, but {why}"
    return Verdict.CLEAN, f"{outcome}, with {share:.0%} of the pool planted"
