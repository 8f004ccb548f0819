"""Marks disables, enables and changes of mode on Grafana's dashboards."""

import contextlib

from kvwatch.agent.config.schema import LiveConfig
from kvwatch.agent.model import history
from kvwatch.agent.model.history import Event
from kvwatch.agent.storage.database import Database
from kvwatch.core.messages import log

_MARKED = (history.DISABLE, history.REMOVE_NODE, history.ENABLE, history.MODE)
# While Grafana is away, this many changes wait for it.
MAX_WAITING = 100


class Annotator:
    """The timeline in the database is its queue, so a restart loses nothing."""

    def __init__(self, db: Database, node: str, config: LiveConfig) -> None:
        self.problem: str | None = None
        self._db = db
        self._node = node
        self._config = config
        self._done: set[Event] = set()

    def step(self) -> None:
        config = self._config.current
        if config.grafana is None:
            return
        events = {Event(**row) for row in self._db.events(MAX_WAITING, actions=_MARKED)}
        self._done &= events
        # Every node of a fleet has each event, and the one where it happened marks it.
        due = [event for event in events - self._done if event.node == self._node]
        if not due:
            return
        # Imported here, as most agents never need it and it takes time and memory.
        from kvwatch.grafana.server import Grafana, GrafanaError

        server = Grafana(config.grafana.url, config.grafana.token.value, config.grafana.ca_file)
        try:
            with contextlib.closing(server):
                for event in sorted(due, key=lambda event: event.time):
                    server.annotate(event.time, _text(event, config.deployment), [event.action])
                    self._done.add(event)
            self.problem = None
        except GrafanaError as error:
            if str(error) != self.problem:
                log.warning("Could not annotate the dashboards, and will try again: %s", error)
            self.problem = str(error)


def _text(event: Event, deployment: str) -> str:
    subject = f"{event.model} in {deployment}" if event.model else deployment
    action = f"{event.action} (forced)" if event.forced else event.action
    return f"{action}: {subject}, by {event.actor} on {event.node}: {event.reason}"
