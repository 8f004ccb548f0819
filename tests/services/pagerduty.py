"""A stand-in for PagerDuty's Events API v2, over TLS on loopback.

It holds senders to the schema, limits and de-duplication of PagerDuty's developer docs.
"""

import collections
import http.server
import json
import threading
import time
import uuid
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import pydantic
from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, HttpUrl

from kvwatch.lab.process import HOST
from tests.services.certificates import Certificates

ROUTING_KEY = "0123456789abcdef" * 2
MAX_BODY_BYTES = 512_000
EVENTS_A_MINUTE = 120
# Mishaps other than a status: never answer; take the event and never answer.
HANG, TAKE_AND_HANG = "hang", "take and hang"
_Text = Annotated[str, Field(min_length=1)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class _Link(_Strict):
    href: HttpUrl
    text: str = ""


class _Payload(_Strict):
    summary: _Text = Field(max_length=1024)
    source: _Text
    severity: Literal["critical", "error", "warning", "info"]
    timestamp: AwareDatetime | None = None
    component: str = ""
    group: str = ""
    kind: str = Field("", alias="class")
    custom_details: dict[str, Any] = {}


class _Event(_Strict):
    routing_key: Literal[ROUTING_KEY]
    event_action: Literal["trigger", "acknowledge", "resolve"]
    dedup_key: Annotated[_Text, Field(max_length=255)] | None = None
    payload: dict[str, Any] | None = None
    client: str = ""
    client_url: str = ""
    links: list[_Link] = []
    images: list[dict[str, str]] = []


@dataclass
class Incident:
    key: str
    # The trigger that opened it.
    event: dict
    is_open: bool = True
    triggers: list = field(default_factory=list)

    @property
    def payload(self):
        return self.event["payload"]


class PagerDuty:
    """A context manager."""

    def __init__(self, folder):
        self.incidents = []
        # Why each event that broke the schema or a limit was refused.
        self.violations = []
        # Each request takes the first. While there is none, `outage` is its mishap.
        self.mishaps = collections.deque()
        self.outage = None
        self.requests = 0
        self._accepted = []
        self._lock = threading.Lock()
        self._closing = threading.Event()
        certificates = Certificates(folder)
        self.ca_file = certificates.ca_file
        self._key_file = folder / "routing-key"
        self._key_file.write_text(ROUTING_KEY)
        self._server = _Server((HOST, 0), _Handler)
        self._server.stand_in = self
        self._server.socket = certificates.for_server().wrap_socket(
            self._server.socket, server_side=True, do_handshake_on_connect=False
        )
        self.url = f"https://{HOST}:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._closing.set()
        self._server.shutdown()
        self._server.server_close()

    def settings(self, **more):
        """An agent's `pagerduty` section."""
        key = {"file": str(self._key_file)}
        return {"url": self.url, "ca_file": self.ca_file, "routing_key": key} | more

    def about(self, component, kind=None):
        return [
            incident
            for incident in list(self.incidents)
            if incident.payload.get("component") == component
            and kind in (None, incident.payload.get("class"))
        ]

    def answer(self, path, body):
        """A status and a body, or None for no answer."""
        with self._lock:
            self.requests += 1
            mishap = self.mishaps.popleft() if self.mishaps else self.outage
            if isinstance(mishap, int):
                return mishap, {"status": "trouble"}
            answer = None if mishap == HANG else self._take(path, body)
        if mishap:
            self._closing.wait(60)
            return None
        return answer

    def _take(self, path, body):
        now = time.monotonic()
        if sum(now - at < 60 for at in self._accepted) >= EVENTS_A_MINUTE:
            return 429, {"status": "throttle event"}
        try:
            event = _check(path, body)
        except ValueError as error:
            self.violations.append(str(error))
            return 400, {"status": "invalid event", "errors": [str(error)]}
        self._accepted.append(now)
        key = event.get("dedup_key") or uuid.uuid4().hex
        incident = next((i for i in self.incidents if i.key == key and i.is_open), None)
        if event["event_action"] == "trigger":
            if incident is None:
                self.incidents.append(incident := Incident(key, event))
            incident.triggers.append(event)
        elif incident and event["event_action"] == "resolve":
            incident.is_open = False
        return 202, {"status": "success", "message": "Event processed", "dedup_key": key}


def _check(path, body):
    if path != "/v2/enqueue" or len(body) > MAX_BODY_BYTES:
        raise ValueError(f"{len(body)} bytes to {path}")
    try:
        event = _Event.model_validate_json(body)
        if event.event_action == "trigger":
            _Payload.model_validate_json(json.dumps(event.payload))
        elif event.dedup_key is None:
            raise ValueError(f"{event.event_action} needs a dedup_key")
    except pydantic.ValidationError as error:
        raise ValueError(str(error)) from None
    return json.loads(body)


class _Server(http.server.ThreadingHTTPServer):
    def handle_error(self, *_):
        """Senders get killed."""


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        length = int(self.headers["Content-Length"])
        body = self.rfile.read(length)
        if len(body) == length and (answer := self.server.stand_in.answer(self.path, body)):
            content = json.dumps(answer[1]).encode()
            self.send_response(answer[0])
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

    def log_message(self, *_):
        pass
