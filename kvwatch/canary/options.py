"""What a round is asked to do."""

from dataclasses import dataclass
from enum import Enum

from kvwatch.canary.verdicts import Signal

DEFAULT_PLANT_TOKENS = 200_000
DEFAULT_SIGNALS = frozenset(Signal) - {Signal.ABORT_RACE}
# A short round sends no longer prompt.
SHORT_TOKENS = 20_000
# Of any prompt. A search for an unknown limit stops sooner, unless it is told otherwise.
LONGEST_TOKENS = 1 << 24
DEFAULT_SEARCH_TOKENS = 131_072
# Room for a prompt's fresh start, its facts and its question.
SHORTEST_TOKENS = 160


class Api(str, Enum):
    COMPLETIONS = "completions"
    CHAT = "chat"


@dataclass(frozen=True, kw_only=True)
class Options:
    signals: frozenset[Signal] = DEFAULT_SIGNALS
    short: bool = False
    # Run Echo and Influence without a suspicion.
    deep: bool = False
    # In place of the planned lengths of Recall, Timing and a deep round.
    lengths: tuple[int, ...] = ()
    # The most to plant for one marker.
    plant_tokens: int = DEFAULT_PLANT_TOKENS
    search_tokens: int = DEFAULT_SEARCH_TOKENS
    # Go straight to the SGLang engines that can be reached.
    direct: bool = True
    # None takes the first that works.
    api: Api | None = None
    stream: bool | None = None
    # The endpoint promises to keep the prefix caches of different salts apart.
    salted: bool = False
