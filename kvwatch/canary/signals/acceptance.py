"""Acceptance: a prompt that prefill cannot hold must not be answered."""

from collections.abc import Awaitable, Callable, Sequence

from kvwatch.canary import lanes
from kvwatch.canary.endpoints import Ask
from kvwatch.canary.model import HITS, Signal, Verdict
from kvwatch.canary.session import NotSentError, Session
from kvwatch.engines.http import RefusedError
from kvwatch.engines.model import Engine

# The second token is the first that decode computes.
_ANSWER_TOKENS = 2
Reread = Callable[[Engine], Awaitable[Engine]]


async def run(
    session: Session, first: Sequence[int], lengths: Sequence[int], reread: Reread
) -> list[int]:
    """Returns the lengths over the limit that were answered as if in full.

    A hit at one of `first` goes on to `lengths`, as a marker comes back best from a short prompt.
    """
    answered = []
    # The longest that decode takes is the likeliest to be a proof.
    takes = max((node.input_limit for node in session.lane.readers), default=0)
    held = lanes.most_held(node.engine for node in session.lane.writers) or 0
    for tokens in [*first, *sorted(lengths, key=lambda n: (not held < n < takes, n))]:
        session.tell(f"acceptance at {tokens} tokens")
        verdict, outcome, in_full = await _judge(session, tokens, reread)
        session.record(Signal.ACCEPTANCE, tokens, verdict, outcome)
        if in_full:
            answered.append(tokens)
            session.suspect(tokens)
        if verdict in HITS and (tokens in lengths or tokens not in first):
            session.suspects[:] = [n for n in session.suspects if n == tokens or n not in first]
            break
    return answered


async def _judge(session: Session, tokens: int, reread: Reread) -> tuple[Verdict, str, bool]:
    ask = Ask(await session.filler(tokens), _ANSWER_TOKENS, doubtful=True)
    try:
        claimed = (await session.ask(ask, fresh=True)).prompt_tokens
    except NotSentError as reason:
        return Verdict.INCONCLUSIVE, str(reason), False
    except RefusedError as refusal:
        return Verdict.CLEAN, f"refused ({refusal})", False
    lane = session.lane
    writers = [node.engine for node in lane.writers]
    held = lanes.most_held(writers)
    if held and claimed > held and lane.pinned:
        # It may have restarted with a larger pool since it was read.
        held = lanes.most_held([await reread(engine) for engine in writers])
    if held and claimed > held:
        outcome = f"answered as {claimed} tokens, though prefill holds {held}"
        if lane.pinned:
            return Verdict.LEAK, outcome, True
        # A node that is not known here may have held it, or a gateway may have cut it.
        return Verdict.ANOMALY, f"{outcome} on the nodes that are known", True
    if claimed < tokens:
        return Verdict.CLEAN, f"cut to {claimed} tokens, and says so", False
    if claimed > max((node.input_limit for node in lane.writers), default=claimed):
        return Verdict.INCONCLUSIVE, "answered, over prefill's limit but within its pool", True
    return Verdict.CLEAN, "answered, within a node's limit", False
