"""What a round is asked to do."""

from dataclasses import dataclass
from enum import Enum

from kvwatch.canary.verdicts import Signal

DEFAULT_PLANT_TOKENS = 200_000
DEFAULT_SIGNALS = frozenset(Signal) - {Signal.ABORT_RACE}
# These look for faults that only some lengths have.
LENGTH_SIGNALS = frozenset([Signal.ACCEPTANCE, Signal.RECALL, Signal.TIMING])
# A short round sends no longer prompt.
SHORT_TOKENS = 20_000
# Of any prompt.
LONGEST_TOKENS = 1 << 24
# Where the search for a limit ends, unless the endpoint states a longer context.
USUAL_SEARCH_TOKENS = 131_072
# A prompt this close to a limit has tried it. The rest is room for an answer.
NEAR_TOKENS = 64
# Room for a prompt's fresh start, its facts and its question.
SHORTEST_TOKENS = 160


class Api(str, Enum):
    COMPLETIONS = "completions"
    CHAT = "chat"


@dataclass(frozen=True, kw_only=True)
class Options:
    signals: frozenset[Signal] = DEFAULT_SIGNALS
    # Those that were asked for by name. The round is not clean unless each of them is.
    required: frozenset[Signal] = frozenset()
    short: bool = False
    # Run Echo and Influence without a suspicion.
    deep: bool = False
    # In place of the planned lengths of Recall, Timing and a deep round.
    lengths: tuple[int, ...] = ()
    # The most to plant for one marker.
    plant_tokens: int = DEFAULT_PLANT_TOKENS
    # None goes past the stated context length.
    search_tokens: int | None = None
    # Go straight to the SGLang engines that can be reached.
    direct: bool = True
    # None takes the first that works.
    api: Api | None = None
    stream: bool | None = None
    # The endpoint promises to keep the prefix caches of different salts apart.
    salted: bool = False
