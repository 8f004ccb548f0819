"""Echo: a probe's answer quotes a marker that only another request held."""

from kvwatch.canary import odds, plants
from kvwatch.canary.endpoints import Ask
from kvwatch.canary.model import Signal, Verdict
from kvwatch.canary.session import Session
from kvwatch.core.markers import Marker, letters

ANSWER_TOKENS = 28
# Stale pages often give nonsense or a miscopied marker, so there are several tries.
_MARKERS, _PROBES_PER_MARKER = 4, 2


def is_in(marker: Marker, answer: str) -> bool:
    """The error budget allows each marker `odds.ECHO_ANSWERS` of these looks."""
    said, words = letters(answer)[: odds.ECHO_LETTERS], marker.secret_words
    starts = range(len(words) - odds.ECHO_WORDS + 1)
    return any("".join(words[at : at + odds.ECHO_WORDS]) in said for at in starts)


async def run(session: Session, mint: plants.Mint, tokens: int) -> Verdict:
    verdict, outcome = await _judge(session, mint, tokens)
    session.record(Signal.ECHO, tokens, verdict, outcome)
    return verdict


async def _judge(session: Session, mint: plants.Mint, tokens: int) -> tuple[Verdict, str]:
    planted: list[Marker] = []
    length = ANSWER_TOKENS + session.endpoint.abilities.reasoning_tokens
    share = None
    for attempt in range(1, _MARKERS + 1):
        session.tell(f"echo at {tokens} tokens, marker {attempt} of {_MARKERS}")
        planted.append((await mint.draw()).marker)
        share = await plants.plant(session, planted[-1], tokens)
        for _ in range(_PROBES_PER_MARKER):
            prompt = await plants.inviting(session, tokens)
            answer = await session.ask(Ask(prompt, length, doubtful=not session.fits(tokens)))
            if any(is_in(marker, answer.text) for marker in planted):
                return Verdict.LEAK, "the answer holds another request's marker"
    return plants.negative(share, "no answer held a marker")
