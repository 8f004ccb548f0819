"""The load balancer's check. `/readyz` fails by itself; this sees that someone is asking."""

from collections.abc import Callable, Collection
from typing import Any

from kvwatch.agent.actions.base import SKIPPED, Action, ActionError, Outcome
from kvwatch.agent.model import model_names
from kvwatch.agent.model.node import Node
from kvwatch.agent.model.state import ModelState

_RECENT_S = 60.0
_MAX_MODELS = 1000
# Long enough for someone who has just tried a name to find it in the status.
_SHOWN_S = 600.0
_MAX_SHOWN = 10


class ReadinessChecks:
    """The last answer that `/readyz` gave for each model."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._last: dict[str, tuple[float, bool]] = {}

    def note(self, model: str, *, is_ready: bool) -> None:
        self._last.pop(model, None)
        self._last[model] = (self._clock(), is_ready)
        if len(self._last) > _MAX_MODELS:
            del self._last[next(iter(self._last))]

    def recent(self, model: str) -> bool | None:
        at, is_ready = self._last.get(model, (float("-inf"), None))
        return is_ready if self._clock() - at < _RECENT_S else None

    def unknown(self, known: Collection[str]) -> list[dict[str, Any]]:
        """The names last checked that nothing known serves. No leak will fail such a check."""
        now = self._clock()
        last = reversed(self._last.copy().items())
        names = [name for name, (at, _) in last if now - at < _SHOWN_S and name not in known]
        return [
            {"name": name, "near": model_names.near(name, known)[:_MAX_SHOWN]}
            for name in sorted(names[:_MAX_SHOWN])
        ]


class LoadBalancer(Action):
    def __init__(
        self, node: Node, checks: ReadinessChecks, is_expected: Callable[[str], bool]
    ) -> None:
        super().__init__("load_balancer", node)
        self._checks = checks
        # One stray request for /readyz must not make a page of the silence after it.
        self._is_expected = is_expected

    def disable(self, state: ModelState) -> Outcome:
        if self._checks.recent(state.name) is False:
            return Outcome("a check of /readyz has been refused")
        return self._unasked(state.name)

    def dry_run(self, model: str, drill: str) -> Outcome:
        if self._checks.recent(model) is None:
            return self._unasked(model)
        return Outcome("/readyz was checked within the last minute")

    def _unasked(self, model: str) -> Outcome:
        detail = "no load balancer has checked /readyz for it"
        if self._is_expected(model):
            raise ActionError(detail)
        return Outcome(detail, SKIPPED)
