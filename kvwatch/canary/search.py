"""Finds the input limit of an endpoint whose engines cannot be read."""

import math
from dataclasses import dataclass

from kvwatch.canary.endpoints import Ask
from kvwatch.canary.model import LONGEST_TOKENS, NEAR_TOKENS, SHORTEST_TOKENS, USUAL_SEARCH_TOKENS
from kvwatch.canary.session import Session
from kvwatch.engines.http import RefusedError

# Enough to come within one token of a limit of 4,096, and within 0.03% of any other.
_HALVINGS = 12
# What the halvings may cost, in prompts as long as the longest that was served.
_HALVING_BUDGET = 8
# Room for an answer of this length must be left too.
ANSWER_TOKENS = 3


@dataclass(frozen=True)
class Found:
    served: int
    # False if the search ended with every length served.
    is_limit: bool = True


async def longest_served(session: Session, stated: int | None, longest: int | None) -> Found:
    """`stated` is the context length that the endpoint gives for itself.

    Unless it is told the `longest` to try, the search goes past that.
    """
    past_stated = (stated or 0) + NEAR_TOKENS
    end = min(longest or max(USUAL_SEARCH_TOKENS, past_stated), LONGEST_TOKENS)
    near = [stated - gap for gap in (NEAR_TOKENS, 2 * ANSWER_TOKENS, 0)] if stated else []
    stops = [tokens for tokens in near if SHORTEST_TOKENS <= tokens <= end]
    served, tokens = 0, min(SHORTEST_TOKENS * 2, end)
    while True:
        tokens = min([tokens, *(stop for stop in stops if stop > served)])
        taken = await _taken(session, tokens)
        # One refusal does not speak for longer prompts, which a gateway may send elsewhere.
        if not _is_whole(taken, tokens) and stops and tokens < stops[0]:
            taken_there = await _taken(session, stops[0])
            if _is_whole(taken_there, stops[0]):
                tokens, taken = stops[0], taken_there
        if taken is None:
            return Found(await _narrow(session, served, tokens))
        if not _is_whole(taken, tokens):  # it cut the prompt, and says so
            return Found(max(served, taken))
        if tokens >= end:
            return Found(tokens, is_limit=False)
        served, tokens = tokens, min(tokens * 2, end)


async def _narrow(session: Session, served: int, refused: int) -> int:
    budget = session.result.tokens_spent + _HALVING_BUDGET * max(served, SHORTEST_TOKENS)
    for _ in range(_HALVINGS):
        # After a hang or a 5xx, another failure could open a router's circuit breaker.
        if refused - served <= max(1, served >> _HALVINGS) or session.ceiling < math.inf:
            break
        if session.result.tokens_spent > budget:
            break
        tokens = (served + refused) // 2
        if await _taken(session, tokens) is None:
            refused = tokens
        else:
            served = tokens
    return served


def _is_whole(taken: int | None, tokens: int) -> bool:
    return taken is not None and taken >= tokens * 0.99


async def _taken(session: Session, tokens: int) -> int | None:
    session.tell(f"searching for the input limit, at {tokens} tokens")
    ask = Ask(await session.filler(tokens), ANSWER_TOKENS, doubtful=True)
    try:
        return (await session.ask(ask, fresh=True)).prompt_tokens
    except RefusedError:
        return None
