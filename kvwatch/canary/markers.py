"""Secret markers: random, so no client can send one, and made of words that any model can copy."""

import re
import secrets
from dataclasses import dataclass, field

_WORD_LIST = """
    acorn amber anchor apple arrow autumn badge bamboo barrel basket beach bell berry bicycle
    blanket bottle bread bridge bronze bucket butter cabin camel candle canyon carpet castle cedar
    cherry circle cloud clover coffee comet copper coral cotton crystal desert diamond dolphin
    dragon eagle engine falcon feather forest fossil garden garlic ginger glacier granite grape
    guitar hammer harbor helmet honey horse island ivory jacket jungle kettle ladder lantern lemon
    lily lion magnet mango maple marble meadow mirror monkey mountain needle ocean olive onion
    orange orchid palace panda paper peach pearl pencil pepper piano pillow planet pocket pumpkin
    puzzle rabbit rainbow ribbon river rocket saddle salmon shadow silver spider spring stone sugar
    summer sunset temple thunder tiger timber tomato tower tunnel turtle valley velvet violet wagon
    walnut willow window winter
"""
WORDS = tuple(_WORD_LIST.split())
WORDS_PER_MARKER = 5
DIGITS = 4


def _squeeze(text: str) -> str:
    return re.sub(r"[\W_]+", "", text).casefold()


@dataclass(frozen=True)
class Marker:
    text: str = field(repr=False)

    @classmethod
    def fresh(cls) -> "Marker":
        words = secrets.SystemRandom().sample(WORDS, WORDS_PER_MARKER)
        return cls(f"{' '.join(words)} {secrets.randbelow(10**DIGITS):0{DIGITS}d}")

    def appears_in(self, answer: str) -> bool:
        """Only the whole marker counts, in any case, spacing or punctuation."""
        return _squeeze(self.text) in _squeeze(answer)
