"""The entry point."""

import functools
from collections.abc import Callable
from typing import Any

from kvwatch.engine_hooks.compat import targets
from kvwatch.engine_hooks.front_end_hooks import FrontEndHooks
from kvwatch.engine_hooks.guard import guarded
from kvwatch.engine_hooks.ledger.hooks import LedgerHooks
from kvwatch.engine_hooks.rank import Rank
from kvwatch.engine_hooks.rank_hooks import RankHooks
from kvwatch.engine_hooks.reporter import Reporter
from kvwatch.engine_hooks.settings import Settings


def install() -> None:
    """SGLang calls this once in each of its processes."""
    settings = Settings.from_environment()
    if settings.mode is None:
        return
    plugin = Plugin(settings, Reporter(settings.folder, settings.mode))
    for name in targets.TARGETS:
        targets.register(name, plugin.wrapper(name), settings.assumed_version)


class Plugin:
    def __init__(self, settings: Settings, reporter: Reporter) -> None:
        reporter.mode_is_mistyped = settings.mode_is_mistyped
        self.ledger = LedgerHooks(reporter)
        self.rank = Rank(settings, reporter, self.ledger, self.attach)
        self._parts = (
            FrontEndHooks(settings, reporter),
            RankHooks(settings, reporter, self.rank),
            self.ledger,
        )
        self._reporter = reporter

    def attach(self, hook: str, owner: Any, method: str) -> bool:
        return targets.wrap(owner, method, self.wrapper(hook))

    def wrapper(self, hook: str) -> Callable[..., Any]:
        """Where two parts watch one function, an error in either leaves the other running."""
        wrappers = []
        for part in self._parts:
            before, after = (getattr(part, f"{when}_{hook}", None) for when in ("before", "after"))
            if before or after:
                on_error = functools.partial(self._failed, part, hook)
                wrappers.append(guarded(on_error, before, after, self._reporter.stopwatch, hook))
        return functools.reduce(_nested, wrappers)

    def _failed(self, part: object, hook: str, error: Exception) -> None:
        if isinstance(part, RankHooks):
            part.failed(hook)
        # At the gate, a handoff may have passed that the ledger did not hear of.
        if part is self.ledger or hook == "gate":
            self.ledger.failed()
        self._reporter.start()
        self._reporter.hook_failed(hook, error)


def _nested(outer: Callable[..., Any], inner: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return outer(functools.partial(inner, original), *args, **kwargs)

    return wrapper
