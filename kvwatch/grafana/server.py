"""Grafana's HTTP API, through grafana-client."""

import contextlib
import html
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import httpx
import niquests
from grafana_client.api import GrafanaApi
from grafana_client.client import GrafanaException

from kvwatch.core.messages import InputError, KvwatchError, printable

# Written by `make generate`, with the files in dashboards/.
BUNDLE = Path(__file__).with_name("dashboards.json")
FOLDER_UID = "kvwatch"
TAG = "kvwatch"
_TIMEOUT_S = 15.0


class GrafanaError(KvwatchError):
    """Its text quotes no credential."""


class Grafana:
    def __init__(self, url: str, token: str | None, ca_file: Path | None = None) -> None:
        """`url` may hold a user and password in place of the token."""
        try:
            parts = httpx.URL(url.strip())
            is_http = parts.scheme in ("http", "https") and parts.host
        except (httpx.InvalidURL, ValueError):
            raise InputError("Grafana's address is not a valid URL") from None
        if not (is_http and 0 < (parts.port or 1) < 65536):
            raise InputError("Grafana's address must be like https://grafana.example.com")
        if token and not (token.isascii() and token.isprintable()):
            raise InputError("Grafana's token holds characters that an HTTP header cannot carry")
        self.origin = f"{parts.scheme}://{parts.netloc.decode()}"
        # The client's own `from_url` mangles a sub-path, an IPv6 address and an escaped password.
        self._api = GrafanaApi(
            token or ((parts.username, parts.password) if parts.username else None),
            protocol=parts.scheme,
            host=parts.netloc.decode(),
            url_path_prefix=f"{parts.path.strip('/')}/".lstrip("/"),
            verify=str(ca_file) if ca_file else True,
            timeout=_TIMEOUT_S,
        )

    def close(self) -> None:
        self._api.client.s.close()

    def push(self, folder: str) -> list[dict[str, str]]:
        """Replaces the dashboards, which have fixed uids. Returns their titles and addresses."""
        pushed = []
        with self._explained():
            uid = self._folder(folder)
            for dashboard in json.loads(BUNDLE.read_bytes()):
                request = {"dashboard": dashboard, "folderUid": uid, "overwrite": True}
                path = self._api.dashboard.update_dashboard(request)["url"]
                pushed.append({"title": dashboard["title"], "url": f"{self.origin}{path}"})
        return pushed

    def annotate(self, at: float, text: str, tags: Sequence[str]) -> None:
        """Harmless to repeat. Grafana renders an annotation as HTML."""
        at_ms, shown, annotations = int(at * 1000), html.escape(text), self._api.annotations
        with self._explained():
            known = annotations.find_annotations(time_from=at_ms, time_to=at_ms, tags=[TAG])
            if not any(other["text"] == shown for other in known):
                annotations.add_annotation(
                    time_from=at_ms, time_to=at_ms, tags=[TAG, *tags], text=shown
                )

    def _folder(self, title: str) -> Any:
        """An existing one of this title is used, whoever made it."""
        folders = self._api.folder.get_all_folders()
        if found := next((folder for folder in folders if folder["title"] == title), None):
            return found["uid"]
        is_taken = any(folder["uid"] == FOLDER_UID for folder in folders)
        return self._api.folder.create_folder(title, None if is_taken else FOLDER_UID)["uid"]

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except GrafanaException as error:
            raise GrafanaError(f"{self.origin} {_refusal(error)}") from None
        except (LookupError, TypeError, ValueError, RecursionError):
            raise GrafanaError(f"{self.origin} does not answer as Grafana does") from None
        except (niquests.RequestException, OSError) as error:
            raise GrafanaError(f"cannot reach {self.origin}: {type(error).__name__}") from None


def _refusal(error: GrafanaException) -> str:
    if not error.status_code:
        return "gave no answer"
    if error.status_code in (401, 403):
        return f"answered {error.status_code}: it needs a service account's token, as an Editor"
    said = error.response.get("message", "") if isinstance(error.response, dict) else ""
    return f"answered {error.status_code}: {printable(said)}".removesuffix(": ")
