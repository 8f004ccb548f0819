"""Abort race: abandon a marked prompt in mid-transfer, while other probes take its pages.

On an engine that frees them too early this corrupts whichever request gets them, so it is opt-in.
"""

import asyncio
import contextlib
import secrets

from kvwatch.canary import plants
from kvwatch.canary.endpoints import Ask
from kvwatch.canary.model import Signal, Verdict
from kvwatch.canary.session import Session
from kvwatch.canary.signals import echo
from kvwatch.core.markers import Marker
from kvwatch.engines.http import RefusedError

_ATTEMPTS, _WITNESSES = 4, 3
_ANSWER_TOKENS = 3 * echo.ANSWER_TOKENS


async def run(session: Session, mint: plants.Mint, witnesses: Session) -> Verdict:
    """One prefill node sends in order, so `witnesses` should reach the reader through another."""
    tokens = min(plants.length(session), plants.length(witnesses))
    verdict, outcome = Verdict.INCONCLUSIVE, ""
    for attempt in range(_ATTEMPTS):
        session.tell(f"abort race at {tokens} tokens, attempt {attempt + 1} of {_ATTEMPTS}")
        if await _race(session, witnesses, (await mint.draw()).marker, tokens, attempt):
            verdict, outcome = Verdict.LEAK, "an answer holds the marker of an abandoned request"
            break
    else:
        pool = session.lane.reading_pool
        share = min(1.0, (_WITNESSES + 1) * tokens / pool) if pool else None
        verdict, outcome = plants.negative(share, f"{_ATTEMPTS} abandoned prompts left no trace")
    session.record(Signal.ABORT_RACE, tokens, verdict, outcome)
    return verdict


async def _race(
    session: Session, witnesses: Session, marker: Marker, tokens: int, attempt: int
) -> bool:
    # The copy is the last part of a handoff, so the attempts spread over its second half.
    timed = await session.ask(Ask(await session.filler(tokens)))
    moment = 0.5 + 0.5 * (attempt + secrets.SystemRandom().random()) / _ATTEMPTS
    after_s = moment * timed.first_token_s
    marked = await plants.marked(session, marker, tokens)
    prompts = [await plants.reciting(witnesses, tokens) for _ in range(_WITNESSES)]
    length = _ANSWER_TOKENS + witnesses.endpoint.abilities.reasoning_tokens

    async def abandon() -> str:
        with contextlib.suppress(RefusedError):
            await session.ask(Ask(marked, abandon_after_s=after_s))
        return ""

    async def witness(index: int) -> str:
        await session.timer.sleep(after_s)
        return (await witnesses.ask(Ask(prompts[index], length))).text

    work = (abandon(), *map(witness, range(_WITNESSES)))
    answers = await asyncio.gather(*work, return_exceptions=True)
    if any(isinstance(answer, str) and echo.is_in(marker, answer) for answer in answers):
        return True
    for answer in answers:
        if isinstance(answer, BaseException):
            raise answer
    return False
