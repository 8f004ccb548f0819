"""Markers: runs of plain words that only the holders of a deployment's key can make or recognise.

A marker is twelve words of eight bits each: two for the second in which it was made, one that
numbers it within that second, and nine of an HMAC over both.
"""

import contextlib
import hmac
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from kvwatch.core import records
from kvwatch.core.messages import FormatError

# All of one length, so that text can be cut into words without its spaces. Common tokenizers have
# a token for each.
_WORD_LIST = """
    actor album alloy amber angel ankle apple arena armor arrow atlas award bacon badge baker basil
    basin beach beard beast bench berry birch blade bloom board booth brain brass bread brick bride
    broth brush bunch cabin cable camel canal candy canoe cargo cedar chain chair chalk charm cheek
    chess chest chili choir clerk cliff clock cloth cloud coach coast cocoa comet comic coral couch
    craft crane cream creek crowd crown crust curve dairy dance delta diary dough drama dress drift
    drill drone dwarf eagle elbow elder fairy feast fence ferry fiber flame flash fleet flock flood
    flour flute forge frost fruit gauge ghost giant glass globe glory glove goose grace grain grape
    grass grill guard hedge honey horse hotel ivory jelly jewel juice laser lemon lever linen lodge
    lunar lunch magic maize mango maple march marsh medal metal motor mouse movie nerve noble nurse
    ocean olive onion opera orbit organ paint panel pasta patch peace peach pearl pedal penny piano
    pilot pitch pixel pizza plate porch pound pride prism prize pulse pupil puppy purse queen radar
    radio ranch rider ridge river roast robot royal ruler salad sauce scout shade shark sheep sheet
    shelf shell shirt shore shrub skirt slate slice slope smile smoke snack snail snake solar spark
    spear spice spike spine spoon sport spray stack staff stamp steam steel stick stone stool storm
    stove straw sugar swamp swing sword syrup tiger toast tooth torch towel tower trail train tribe
    trout truck trunk tutor uncle valve vapor vault vinyl wagon whale wheat wheel wrist yeast zebra
"""
WORDS = tuple(_WORD_LIST.split())
WORD_LETTERS = 5
MARKER_WORDS = 12
TAG_WORDS = 9
PER_SECOND = len(WORDS)
LIVE_FOR_S = 3600
CLOCK_SKEW_S = 300
_TIME_WORDS = 2
_TIME_WRAPS_S = 1 << 8 * _TIME_WORDS
_NUMBERS = {word: number for number, word in enumerate(WORDS)}
_NOT_LETTERS = re.compile("[^a-z]+")


@dataclass(frozen=True)
class CanaryKey:
    hex: str = field(repr=False)

    @classmethod
    def decode(cls, content: bytes) -> bytes:
        with contextlib.suppress(KeyError, TypeError, ValueError):
            if key := bytes.fromhex(records.decode(content)["hex"]):
                return key
        raise FormatError("it holds no key")


def letters(text: str) -> str:
    """What is left of a text without its case, spacing and punctuation."""
    return _NOT_LETTERS.sub("", text.casefold())


@dataclass(frozen=True)
class Marker:
    second: int
    words: tuple[str, ...] = field(repr=False)

    @classmethod
    def make(cls, key: bytes, second: int, number: int) -> "Marker":
        head = (second % _TIME_WRAPS_S).to_bytes(_TIME_WORDS, "big") + bytes([number])
        return cls(second, tuple(WORDS[byte] for byte in head + _tag(key, second, number)))

    @property
    def text(self) -> str:
        return " ".join(self.words)

    @property
    def secret_words(self) -> tuple[str, ...]:
        """Those that do not follow from the time."""
        return self.words[_TIME_WORDS:]


def live_in(text: str, key: bytes, now: float, not_before: float = 0) -> set[Marker]:
    """The whole markers in `text` that were made with `key` in the last hour."""
    latest = int(now) + CLOCK_SKEW_S
    earliest = max(now - LIVE_FOR_S, not_before)
    found = set()
    for run in _runs(letters(text)):
        for at in range(len(run) - MARKER_WORDS + 1):
            stamp, number = int.from_bytes(run[at : at + _TIME_WORDS], "big"), run[at + _TIME_WORDS]
            second = latest - (latest - stamp) % _TIME_WRAPS_S
            tag = run[at + MARKER_WORDS - TAG_WORDS : at + MARKER_WORDS]
            if second >= earliest and hmac.compare_digest(tag, _tag(key, second, number)):
                found.add(Marker.make(key, second, number))
    return found


def _tag(key: bytes, second: int, number: int) -> bytes:
    return hmac.digest(key, b"kvwatch marker 1 %d %d" % (second, number), "sha256")[:TAG_WORDS]


def _runs(squeezed: str) -> Iterator[bytearray]:
    """The numbers of each run of listed words that is long enough, at whichever offset."""
    for offset in range(WORD_LETTERS):
        run = bytearray()
        for at in range(offset, len(squeezed) + 1, WORD_LETTERS):
            if (number := _NUMBERS.get(squeezed[at : at + WORD_LETTERS])) is not None:
                run.append(number)
            elif run:
                if len(run) >= MARKER_WORDS:
                    yield run
                run = bytearray()
