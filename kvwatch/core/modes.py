"""The rollout ladder."""

from enum import Enum


class Mode(str, Enum):
    """In order of strictness."""

    OBSERVE = "observe"
    BLOCK = "block"
    ENFORCE = "enforce"

    @property
    def blocks(self) -> bool:
        return self is not Mode.OBSERVE


DEFAULT_MODE = Mode.ENFORCE


def least_strict(*modes: Mode | None) -> Mode | None:
    return next((mode for mode in Mode if mode in modes), None)
