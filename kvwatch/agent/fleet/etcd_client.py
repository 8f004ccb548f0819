"""The few calls of etcd's v3 JSON gateway that a fleet needs, with failover and login.

The gateway's usual client, etcd3gw, cannot log in, and does not report a watch that has ended.
"""

import base64
import contextlib
import re
import time
from collections.abc import Iterator
from typing import Any

import httpx

from kvwatch.agent.config.sections import FleetConfig
from kvwatch.agent.config.values import revealed, tls_context
from kvwatch.agent.fleet.store import CompactedError, Entry, StoreError
from kvwatch.core import documents
from kvwatch.core.messages import printable
from kvwatch.engines.transport import Bounded

# One answer can hold the whole fleet's records.
_MAX_ANSWER_MIB = 256
# A member that is cut off from its cluster then ends the watch, instead of staying quiet.
_NEEDS_A_LEADER = {"Grpc-Metadata-Hasleader": "true"}
_STALE_LOGIN = (
    "invalid auth token",
    "user name is empty",
    "revision in header",
    "auth store is old",
)
_SIZE, _QUOTA = "etcd_mvcc_db_total_size_in_bytes", "etcd_server_quota_backend_bytes"
_SIZES = re.compile(rf"^({_SIZE}|{_QUOTA}) (\S+)$", re.MULTILINE)


@contextlib.contextmanager
def _reading_an_answer() -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, AttributeError, TypeError) as error:
        raise StoreError(f"it does not answer as etcd does: {error!r:.120}") from None


class Etcd:
    """A `Store`."""

    def __init__(self, config: FleetConfig) -> None:
        self._config = config
        self._current = 0
        self._token: str | None = None
        self._cluster: str | None = None
        # With a transport of its own, the client uses no proxy from the environment.
        if any(endpoint.startswith("https") for endpoint in config.endpoints):
            trust = tls_context(config.ca_file, config.cert_file, config.key_file)
            transport = httpx.HTTPTransport(verify=trust)
        else:
            transport = httpx.HTTPTransport(verify=False)
        self._http = httpx.Client(
            transport=Bounded(transport, _MAX_ANSWER_MIB), timeout=config.timeout_s
        )

    def close(self) -> None:
        self._http.close()

    @_reading_an_answer()
    def read(self, prefix: str) -> tuple[list[Entry], int]:
        body = self._call("kv/range", _span(prefix))
        return [_entry(kv) for kv in body.get("kvs", ())], int(body["header"]["revision"])

    def put(self, key: str, value: bytes, lease: str | None = None) -> None:
        self._call("kv/put", _put(key, value, lease))

    @_reading_an_answer()
    def swap(
        self, key: str, revision: int, value: bytes, lease: str | None = None
    ) -> tuple[bool, Entry]:
        same = {"key": _text(key), "target": "MOD", "result": "EQUAL", "mod_revision": revision}
        body = self._call(
            "kv/txn",
            {
                "compare": [same],
                "success": [{"request_put": _put(key, value, lease)}],
                "failure": [{"request_range": {"key": _text(key)}}],
            },
        )
        now = int(body["header"]["revision"])
        if body.get("succeeded"):
            return True, Entry(key, value, now, lease)
        found = body["responses"][0]["response_range"].get("kvs")
        return False, _entry(found[0]) if found else Entry(key, None, now)

    def try_a_write(self, key: str) -> None:
        """Raises if etcd would refuse one. It weighs the write before it tests the condition."""
        never = {"key": _text(key), "target": "MOD", "result": "LESS", "mod_revision": 0}
        self._call(
            "kv/txn", {"compare": [never], "success": [{"request_put": _put(key, b"?", None)}]}
        )

    def used_quota(self) -> float | None:
        """The share of its quota that the member's database takes. None if it does not tell."""
        with contextlib.suppress(httpx.HTTPError, LookupError, ValueError, ZeroDivisionError):
            text = self._http.get(f"{self._config.endpoints[self._current]}/metrics").text
            values = dict(_SIZES.findall(text))
            return float(values[_SIZE]) / float(values[_QUOTA])
        return None

    def delete(self, key: str) -> None:
        self._call("kv/deleterange", {"key": _text(key)})

    def delete_under(self, prefix: str) -> None:
        self._call("kv/deleterange", _span(prefix))

    @_reading_an_answer()
    def grant(self, seconds: int) -> str:
        return str(self._call("lease/grant", {"TTL": seconds})["ID"])

    @_reading_an_answer()
    def renew(self, lease: str) -> bool:
        return int(self._call("lease/keepalive", {"ID": lease}).get("TTL", 0)) > 0

    def revoke(self, lease: str) -> None:
        self._call("lease/revoke", {"ID": lease})

    def watch(self, prefix: str, after: int) -> Iterator[list[Entry]]:
        """Changes since the revision `after`, for about the length of the time-out.

        A dead connection is as quiet as an idle one, so the caller then watches anew. etcd is asked
        to end the watch itself, as a read that times out costs the connection and a TLS handshake.
        """
        current, started = self._current, False
        endpoint, lasts_ms = self._config.endpoints[current], int(self._config.timeout_s * 900)
        request = {"create_request": _span(prefix) | {"start_revision": after + 1}}
        try:
            headers = self._headers(endpoint) | {"Grpc-Timeout": f"{lasts_ms}m"}
            due = time.monotonic() + lasts_ms / 1000
            with (
                _reading_an_answer(),
                self._http.stream(
                    "POST", f"{endpoint}/v3/watch", json=request, headers=headers
                ) as response,
            ):
                for line in response.iter_lines():
                    # The farewell is an error, and is read to its end so that the connection lives.
                    if started and time.monotonic() >= due and line.startswith('{"error"'):
                        continue
                    entries, started = self._changes(line, after), True
                    yield entries
            if not (started and time.monotonic() >= due):
                raise StoreError("it ended the watch")
        except CompactedError:
            raise
        except (httpx.HTTPError, StoreError) as error:
            if not (started and isinstance(error, httpx.ReadTimeout)):
                self._move_on(current)
                raise StoreError(f"{endpoint}: {_cause(error)}") from None

    def _changes(self, line: str, after: int) -> list[Entry]:
        cluster, result = self._cluster, self._result(line)
        if result.get("compact_revision"):
            raise CompactedError("it no longer has the changes that this node has missed")
        if result.get("canceled"):
            raise StoreError(printable(result.get("cancel_reason", "it canceled the watch")))
        if cluster != self._cluster or int(result["header"]["revision"]) < after:
            raise StoreError("it has gone back in time")
        return [_entry(event["kv"], event.get("type")) for event in result.get("events", ())]

    def _call(self, path: str, request: dict[str, Any]) -> dict[str, Any]:
        endpoints, first, causes = self._config.endpoints, self._current, []
        for step in range(len(endpoints)):
            current = (first + step) % len(endpoints)
            try:
                return self._call_one(endpoints[current], path, request)
            except (httpx.HTTPError, StoreError) as error:
                self._move_on(current)
                causes.append(f"{endpoints[current]}: {_cause(error)}")
        raise StoreError("; ".join(sorted(causes)))

    @_reading_an_answer()
    def _call_one(self, endpoint: str, path: str, request: dict[str, Any]) -> dict[str, Any]:
        def send() -> dict[str, Any]:
            url, headers = f"{endpoint}/v3/{path}", self._headers(endpoint)
            return self._result(self._http.post(url, json=request, headers=headers).text)

        try:
            return send()
        except StoreError as error:
            if not (self._config.user and any(sign in str(error) for sign in _STALE_LOGIN)):
                raise
        self._token = None
        return send()

    def _headers(self, endpoint: str) -> dict[str, str]:
        config, token = self._config, self._token
        if config.user and token is None:
            login = {"name": config.user, "password": revealed(config.password)}
            answer = self._http.post(f"{endpoint}/v3/auth/authenticate", json=login)
            token = self._token = str(self._result(answer.text)["token"])
        return _NEEDS_A_LEADER | ({"Authorization": token} if token else {})

    def _result(self, text: str) -> dict[str, Any]:
        try:
            body = documents.parse(text)
            if error := body.get("error") or body.get("message"):
                raise StoreError(printable(error["message"] if isinstance(error, dict) else error))
            result: dict[str, Any] = body.get("result", body)
            self._cluster = result["header"]["cluster_id"]
        except (ValueError, LookupError, AttributeError, TypeError):
            raise StoreError(f"it does not answer as etcd does: {printable(text, 120)}") from None
        return result

    def _move_on(self, failed: int) -> None:
        if self._current == failed:
            self._current = (failed + 1) % len(self._config.endpoints)


def _cause(error: Exception) -> str:
    return printable(error) or type(error).__name__


def _text(content: str | bytes) -> str:
    return base64.b64encode(content.encode() if isinstance(content, str) else content).decode()


def _span(prefix: str) -> dict[str, Any]:
    """`prefix` ends in "/", which "0" follows."""
    return {"key": _text(prefix), "range_end": _text(f"{prefix[:-1]}0")}


def _put(key: str, value: bytes, lease: str | None) -> dict[str, str]:
    return {"key": _text(key), "value": _text(value), "lease": lease or "0"}


def _entry(kv: dict[str, Any], event: str | None = None) -> Entry:
    value = None if event == "DELETE" else base64.b64decode(kv.get("value", ""))
    key = base64.b64decode(kv["key"]).decode(errors="replace")
    return Entry(key, value, int(kv["mod_revision"]), kv.get("lease"))
