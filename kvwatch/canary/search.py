"""Finds the input limit of an endpoint whose engines cannot be read."""

from kvwatch.canary.endpoints import Ask
from kvwatch.canary.options import SHORTEST_TOKENS
from kvwatch.canary.session import Session
from kvwatch.survey.client import RefusedError

# Enough to come within one token of a limit of 4,096, and within 0.03% of any other.
_HALVINGS = 12
# What the halvings may cost, in prompts as long as the longest that was served.
_HALVING_BUDGET = 8
# Room for an answer of this length must be left too.
ANSWER_TOKENS = 3


async def input_limit(session: Session, stated: int | None, longest: int) -> int | None:
    """The least length that may not be served, or None if all up to `longest` are.

    `stated` is the context length that the endpoint gives for itself.
    """
    served, refused = 0, None
    tokens = min(SHORTEST_TOKENS * 2, longest)
    while refused is None:
        if stated and served < stated - 2 * ANSWER_TOKENS < tokens:
            tokens = stated - 2 * ANSWER_TOKENS
        elif stated and served < stated < tokens:
            tokens = stated
        taken = await _taken(session, tokens)
        if taken is None:
            refused = tokens
        elif taken < tokens * 0.99:  # it cut the prompt, and says so
            return max(served, taken) + 1
        elif tokens >= longest:
            return None
        else:
            served, tokens = tokens, min(tokens * 2, longest)

    budget = session.result.tokens_spent + _HALVING_BUDGET * max(served, SHORTEST_TOKENS)
    for _ in range(_HALVINGS):
        # After a hang or a 5xx, another failure could open a router's circuit breaker.
        if refused - served <= 1 or refused >= session.ceiling:
            break
        if session.result.tokens_spent > budget:
            break
        tokens = (served + refused) // 2
        if await _taken(session, tokens) is None:
            refused = tokens
        else:
            served = tokens
    return served + 1


async def _taken(session: Session, tokens: int) -> int | None:
    session.tell(f"searching for the input limit, at {tokens} tokens")
    ask = Ask(await session.filler(tokens), ANSWER_TOKENS, doubtful=True)
    try:
        return (await session.ask(ask, fresh=True)).prompt_tokens
    except RefusedError:
        return None
