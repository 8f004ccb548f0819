"""Declares hooks, and calls and times their handlers. No exception of ours reaches the engine.

They are timed in one second of every ten. The writer's thread swaps the timed functions in and out,
so in the other nine a step does not even test a flag.
"""

import collections
import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from kvwatch.core.reports import Check

_WINDOW_S = 1.0
_PAUSE_S = 9.0
ROLES = ("prefill", "decode", "unified")
# Returned by a `before_` handler to leave the engine's function uncalled.
HANDLED = object()


class HookTimer:
    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self.on_change: Callable[[], None] = lambda: None
        # For whoever swaps the functions.
        self.lock = threading.Lock()
        # Both as of the last window's end, so that their ratio is right. Replaced whole.
        self.totals: tuple[dict[str, float], float] = ({}, 0.0)
        self._clock = clock
        self.busy_s: dict[str, float] = {}
        self._is_timing = False
        self._since = float("-inf")

    def timed(self, hook: str, function: Callable[..., object]) -> Callable[..., object]:
        busy_s, clock = self.busy_s, self._clock

        def wrapper(*args: Any, **kwargs: Any) -> object:
            began = clock()
            try:
                return function(*args, **kwargs)
            finally:
                busy_s[hook] += clock() - began

        return wrapper if self._is_timing else function

    def tick(self) -> None:
        now = self._clock()
        if now - self._since < (_WINDOW_S if self._is_timing else _PAUSE_S):
            return
        self._is_timing = not self._is_timing
        self.on_change()
        if not self._is_timing:
            self.totals = (dict(self.busy_s), self.totals[1] + now - self._since)
        self._since = now


@dataclass(frozen=True)
class Instead:
    """Returned by a `before_` handler to make the call itself. It gets the engine's function."""

    call: Callable[[Callable[..., Any]], Any]


@dataclass(frozen=True)
class Replaced:
    """Returned by an `after_` handler to give the engine another result."""

    result: object


@dataclass(frozen=True)
class Hook:
    name: str
    # A dotted name, or what finds the objects and methods in a scheduler once that is built.
    target: str | Callable[[Any], list[tuple[Any, str]]]
    # The checks that cannot run without it, on these roles.
    needed_by: tuple[Check, ...] = ()
    roles: tuple[str, ...] = ROLES
    # The first release that is known to have the target, and what older ones have in its place.
    since: tuple[int, ...] = ()
    older: str | None = None
    # The first release that is known to be without it.
    until: tuple[int, ...] | None = None
    # Of a target that is found in the scheduler: the dotted names that its methods have.
    methods: tuple[str, ...] = ()

    def serves(self, role: str, check: Check) -> bool:
        return role in self.roles and check in self.needed_by


def lacks(hooks: Iterable[Hook], attached: Mapping[str, bool], role: str, check: Check) -> bool:
    """`attached` leaves out the targets that this release, or this engine, has no use for."""
    return not all(attached.get(hook.name, True) for hook in hooks if hook.serves(role, check))


@dataclass(slots=True)
class _Handlers:
    # Each with its part. Both are replaced whole, so callers need no lock.
    before: list[tuple[Callable[..., object], object]] = field(default_factory=list)
    after: list[tuple[Callable[..., object], object]] = field(default_factory=list)


class Dispatcher:
    """A part has a `before_NAME` or `after_NAME` method for each hook that it handles.

    Both get the call's arguments, and `after_` gets its result first. Parts are called in the
    order in which they were added. One with a `failed` method hears of its own errors.
    """

    def __init__(self, timer: HookTimer, on_error: Callable[[str, Exception], None]) -> None:
        self._timer = timer
        self._on_error = on_error
        self._parts: list[object] = []
        self._handlers: dict[str, _Handlers] = collections.defaultdict(_Handlers)
        timer.on_change = self._bind

    def add(self, *parts: object) -> None:
        self._parts = [*self._parts, *parts]
        self._bind()

    def remove(self, *parts: object) -> None:
        self._parts = [part for part in self._parts if part not in parts]
        self._bind()

    def wrapper(self, hook: str) -> Callable[..., Any]:
        """It takes the engine's function, whose own exceptions and result pass untouched."""
        handlers, failed = self._handlers[hook], self._failed
        self._bind(hook)

        def wrapper(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            outcome = None
            for handler, part in handlers.before:
                try:
                    outcome = handler(*args, **kwargs) or outcome
                except Exception as error:
                    failed(part, hook, error)
            if outcome is HANDLED:
                return None
            result = (
                outcome.call(original) if type(outcome) is Instead else original(*args, **kwargs)
            )
            for handler, part in handlers.after:
                try:
                    if type(outcome := handler(result, *args, **kwargs)) is Replaced:
                        result = outcome.result
                except Exception as error:
                    failed(part, hook, error)
            return result

        return wrapper

    def _bind(self, only: str | None = None) -> None:
        with self._timer.lock:
            for hook in [only] if only else list(self._handlers):
                handlers = self._handlers[hook]
                handlers.before, handlers.after = (
                    [
                        (self._timer.timed(hook, handler), part)
                        for part in self._parts
                        if (handler := getattr(part, f"{when}_{hook}", None))
                    ]
                    for when in ("before", "after")
                )
                self._timer.busy_s.setdefault(hook, 0.0)

    def _failed(self, part: object, hook: str, error: Exception) -> None:
        with contextlib.suppress(Exception):
            if failed := getattr(part, "failed", None):
                failed(hook)
            self._on_error(hook, error)
