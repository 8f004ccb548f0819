"""Timing: a prompt's first token cannot come much sooner than a shorter prompt's.

One slow control proves nothing, as it may have queued. So a fast answer starts pairs of the two
lengths in random order, where a queue is as likely to hold up either.
"""

import secrets
from collections.abc import Sequence

from kvwatch.canary import odds
from kvwatch.canary.endpoints import Ask
from kvwatch.canary.model import Signal, Verdict
from kvwatch.canary.session import Sample, Session
from kvwatch.engines.http import RefusedError

MOST_PAIRS = 64
# The control must take this many times as long, and this much longer, to start the pairs and to
# win one.
_SUSPICIOUS_RATIO, _WINNING_RATIO, _LEAST_GAP_S = 1.5, 1.2, 0.02
# A longer control adds cost and little else.
_AMPLE_RATIO = 4.0
_SUSPICIOUS_STAKE = 100.0


def is_faster(long_s: float, control_s: float, ratio: float = _WINNING_RATIO) -> bool:
    return control_s > max(ratio * long_s, long_s + _LEAST_GAP_S)


def new_stake() -> odds.Stake:
    return odds.Stake(odds.ANOMALY_ALPHA, give_up_below=0.1)


async def run(session: Session, lengths: Sequence[int]) -> Verdict:
    """Judges the round's fresh prompts, after sending one of any of `lengths` that it lacks."""
    for tokens in lengths:
        if all(sample.tokens != tokens for sample in session.samples):
            await _time(session, tokens, fresh=True)
    longest = max((sample.tokens for sample in session.samples), default=0)
    verdict, outcome = Verdict.CLEAN, "no prompt was answered much sooner than a shorter one"
    if len({sample.tokens for sample in session.samples}) < 2:
        verdict, outcome = Verdict.INCONCLUSIVE, "fewer than two lengths were answered"
    elif pair := _suspicious(session.samples):
        longest = pair[0].tokens
        verdict, outcome = await _compare(session, longest, pair[1].tokens)
    session.record(Signal.TIMING, longest, verdict, outcome)
    return verdict


def _suspicious(samples: Sequence[Sample]) -> tuple[Sample, Sample] | None:
    pairs = [
        (fast, control)
        for fast in samples
        for control in samples
        if control.tokens < fast.tokens
        and is_faster(fast.seconds, control.seconds, _SUSPICIOUS_RATIO)
    ]

    def merit(pair: tuple[Sample, Sample]) -> tuple[float, int, int]:
        fast, control = pair
        ratio = min(_AMPLE_RATIO, control.seconds / max(fast.seconds, 1e-9))
        return ratio, fast.tokens, -control.tokens

    return max(pairs, key=merit, default=None)


async def _compare(session: Session, tokens: int, control: int) -> tuple[Verdict, str]:
    session.tell(f"timing {tokens} tokens against {control}")
    stake, wins = new_stake(), 0
    while not stake.decided and stake.trials < MOST_PAIRS:
        order = secrets.SystemRandom().sample([tokens, control], 2)
        seconds = {length: await _time(session, length) for length in order}
        long_s, control_s = seconds[tokens], seconds[control]
        won = long_s is not None and control_s is not None and is_faster(long_s, control_s)
        stake.bet(odds.sign_payout(won))
        wins += won
    score = f"faster than {control} tokens in {wins} of {stake.trials} pairs"
    if stake.convicts:
        session.suspect(tokens)
        return Verdict.ANOMALY, score
    if stake.value >= _SUSPICIOUS_STAKE:
        session.suspect(tokens, f"{tokens} tokens were answered {score}")
        return Verdict.INCONCLUSIVE, f"{score}, which is too few to judge"
    return Verdict.CLEAN, f"{score}, as by chance"


async def _time(session: Session, tokens: int, *, fresh: bool = False) -> float | None:
    """None unless the prompt was answered as if in full."""
    ask = Ask(await session.filler(tokens), doubtful=not session.fits(tokens))
    try:
        answer = await session.ask(ask, fresh=fresh)
    except RefusedError:
        if session.fits(tokens):
            raise
        return None
    return answer.first_token_s if answer.prompt_tokens >= tokens * 0.99 else None
