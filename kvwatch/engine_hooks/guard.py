"""Wraps engine functions so that no exception of ours reaches the engine, where it is fatal."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kvwatch.engine_hooks.stopwatch import Stopwatch

# Both get the call's arguments. `after` gets its result first.
Before = Callable[..., object]
After = Callable[..., object]

# Returned by `before` to leave the engine's function uncalled.
HANDLED = object()


@dataclass(frozen=True)
class Instead:
    """Returned by `before` to make the call itself. It gets the engine's function, unguarded."""

    call: Callable[[Callable[..., Any]], Any]


def guarded(
    on_error: Callable[[Exception], None],
    before: Before | None,
    after: After | None,
    stopwatch: Stopwatch | None = None,
    hook: str = "",
) -> Callable[..., Any]:
    """The engine's own exceptions and result pass through untouched."""
    if stopwatch:
        bare = (before, after)
        timed = [function and stopwatch.timed(hook, function) for function in bare]

        def switch(is_timing: bool) -> None:
            nonlocal before, after
            before, after = timed if is_timing else bare

        stopwatch.switches.append(switch)

    def failed(error: Exception) -> None:
        with contextlib.suppress(Exception):
            on_error(error)

    def wrapper(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        outcome = None
        if before:
            try:
                outcome = before(*args, **kwargs)
            except Exception as error:
                failed(error)
        if outcome is HANDLED:
            return None
        result = outcome.call(original) if type(outcome) is Instead else original(*args, **kwargs)
        if after:
            try:
                after(result, *args, **kwargs)
            except Exception as error:
                failed(error)
        return result

    return wrapper
