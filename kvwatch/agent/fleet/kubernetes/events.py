"""Tells of each disable and enable in a Kubernetes Event, on the model's ConfigMap."""

import collections
import datetime
import threading
import time
from collections.abc import Callable

from lightkube.models.core_v1 import EventSource, ObjectReference
from lightkube.models.meta_v1 import ObjectMeta
from lightkube.resources.core_v1 import Event

from kvwatch.agent.fleet.kubernetes.api import Api, ExistsError, RefusedError
from kvwatch.agent.model import history
from kvwatch.agent.model.node import id_of
from kvwatch.agent.model.state import ModelState
from kvwatch.core.messages import log, printable

# Action -> the Event's type and reason, and what became of the model.
_KINDS = {
    history.DISABLE: ("Warning", "ModelDisabled", "was disabled"),
    history.REMOVE_NODE: ("Warning", "NodeRemoved", "was taken off one node"),
    history.ENABLE: ("Normal", "ModelEnabled", "was enabled"),
}
# An API server keeps an Event for an hour. One that it has dropped must not come back as news.
_KEPT_S = 3600
_MOST_WAITING = 1000


class Events:
    """Every node derives the same name from one change, so two that tell of it make one Event."""

    def __init__(
        self,
        api: Api,
        labels: dict[str, str],
        subject: Callable[[str], ObjectReference],
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._api = api
        self._labels = labels
        self._subject = subject
        self._clock = clock
        self._lock = threading.Lock()
        self._last: dict[str, ModelState] = {}
        self._waiting: collections.deque[history.Event] = collections.deque(maxlen=_MOST_WAITING)
        self._refusal: int | None = None

    def note(self, shared: ModelState, is_ours: Callable[[history.Event], bool]) -> None:
        """With each copy that the store has held. It waits for no call."""
        with self._lock:
            last = self._last.get(shared.name) or ModelState(name=shared.name)
            self._last[shared.name] = shared
        self._waiting.extend(filter(is_ours, history.of_model(last, shared)))

    def send(self) -> None:
        """What the API server cannot take now waits. What it refuses is dropped."""
        while self._waiting:
            change = self._waiting.popleft()
            try:
                if abs(self._clock() - change.time) < _KEPT_S:
                    self._create(change)
            except BaseException:
                self._waiting.appendleft(change)
                raise

    def _create(self, change: history.Event) -> None:
        try:
            self._api.create(self._event(change))
            self._refusal = None
        except ExistsError:
            pass
        except RefusedError as error:
            if error.will_pass:
                raise
            if self._refusal != error.code:
                self._refusal = error.code
                log.warning("Disables and enables do not appear as Events: %s", error)

    def _event(self, change: history.Event) -> Event:
        kind, reason, outcome = _KINDS[change.action]
        subject = self._subject(change.model or "")
        moment = datetime.datetime.fromtimestamp(int(change.time), datetime.timezone.utc)
        how = " by force" if change.forced else ""
        message = f"{change.model} {outcome}{how}, by {change.actor} on {change.node}"
        name = f"{subject.name}.{id_of(ascii(change))[:16]}"
        return Event(
            metadata=ObjectMeta(name=name, labels=self._labels),
            involvedObject=subject,
            type=kind,
            reason=reason,
            message=printable(f"{message}: {change.reason}", 1000),
            source=EventSource(component="kvwatch", host=change.node),
            firstTimestamp=moment,
            lastTimestamp=moment,
            count=1,
        )
