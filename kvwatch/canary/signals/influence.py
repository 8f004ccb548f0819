"""Influence: a probe's log-probabilities follow a marker that only another request held.

Each trial makes fresh markers of equal length and lets chance choose which is planted. A probe
that cannot see the plant cannot favour it over the rest, whatever else sways the numbers. With two
markers and a coin, the error budget would take 47 flawless trials; with 256 it takes eight.
"""

from collections.abc import Mapping, Sequence

from kvwatch.canary import odds, plants
from kvwatch.canary.endpoints import Ask
from kvwatch.canary.model import Signal, Verdict
from kvwatch.canary.session import Session
from kvwatch.core.markers import WORDS, letters

MOST_TRIALS = 24
# The plant beats another marker only by more than this, in nats. Batching moves a
# log-probability by about a hundredth of it.
FLOOR = 1.0
# What a word scores when it is among no position's likeliest tokens.
_UNSEEN = -12.0
_ANSWER_TOKENS = 10
# Where a word takes several tokens, the first stands for it if it has this many letters.
_STEM_LETTERS = 3


def word_scores(logprobs: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Each word's best log-probability at any position, over that of an unseen word."""
    best: dict[str, float] = {}
    for position in logprobs:
        for token, value in position.items():
            stem = letters(token)
            best[stem] = max(value, best.get(stem, _UNSEEN))
    scores = {
        word: max(best.get(word[:n], _UNSEEN) for n in range(_STEM_LETTERS, len(word) + 1))
        for word in WORDS
    }
    return {word: score - _UNSEEN for word, score in scores.items()}


def rank(totals: Sequence[float], chosen: int) -> int:
    """The planted marker's place, behind every other that it does not beat by the floor."""
    return sum(total >= totals[chosen] - FLOOR for total in totals)


def new_stake() -> odds.Stake:
    return odds.Stake(odds.INFLUENCE_ALPHA, give_up_below=0.003)


async def run(session: Session, mint: plants.Mint, tokens: int) -> Verdict:
    verdict, outcome = Verdict.UNSUPPORTED, "the endpoint gives no log-probabilities"
    if not (session.lane.pinned or session.is_held(tokens)):
        outcome = "prefill may reject this length, and log-probabilities then crash SGLang 0.5.19"
    elif session.endpoint.abilities.logprobs:
        verdict, outcome = await _judge(session, mint, tokens)
    session.record(Signal.INFLUENCE, tokens, verdict, outcome)
    return verdict


async def _judge(session: Session, mint: plants.Mint, tokens: int) -> tuple[Verdict, str]:
    stake, share, firsts = new_stake(), None, 0
    # A word's usual score, from earlier trials only, so it knows nothing of this trial's choice.
    usual = dict.fromkeys(WORDS, 0.0)
    while not stake.decided and stake.trials < MOST_TRIALS:
        session.tell(f"influence at {tokens} tokens, trial {stake.trials + 1}")
        draw = await mint.draw()
        share = await plants.plant(session, draw.marker, tokens)
        prompt = await plants.inviting(session, tokens)
        ask = Ask(prompt, _ANSWER_TOKENS, logprobs=True, doubtful=not session.fits(tokens))
        scores = word_scores((await session.ask(ask)).logprobs)
        totals = [
            sum(scores[word] - usual[word] for word in set(marker.secret_words))
            for marker in draw.candidates
        ]
        place = rank(totals, draw.chosen)
        stake.bet(odds.rank_payout(place))
        firsts += place == 1
        usual = {word: was + (scores[word] - was) / stake.trials for word, was in usual.items()}
    score = f"the plant came first of {len(WORDS)} markers in {firsts} of {stake.trials} trials"
    if stake.convicts:
        return Verdict.LEAK, score
    if stake.value > 1 / odds.ANOMALY_ALPHA:
        return Verdict.ANOMALY, f"{score}, which is too few for a proof"
    return plants.negative(share, score)
