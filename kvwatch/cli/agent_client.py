"""Calls a running agent on behalf of a command."""

import getpass
import os
from pathlib import Path
from typing import Any

import httpx

from kvwatch.agent import credentials
from kvwatch.core.errors import InputError, KvwatchError
from kvwatch.core.folder import Folder
from kvwatch.survey.client import base_url

_TIMEOUT_S = 30.0


def read(agent: str, path: str, **query: object) -> Any:
    return _call("GET", agent, path, params={k: v for k, v in query.items() if v is not None})


def change(agent: str, path: str, token_file: Path | None, **body: object) -> Any:
    headers = {"Authorization": f"Bearer {_token(token_file)}"}
    return _call("POST", agent, path, json={"by": _user(), **body}, headers=headers)


def _call(method: str, agent: str, path: str, **options: Any) -> Any:
    agent = base_url(agent if "://" in agent else f"http://{agent}")
    try:
        # With a transport of its own, the client sends the token to no proxy.
        with httpx.Client(transport=httpx.HTTPTransport(), timeout=_TIMEOUT_S) as client:
            response = client.request(method, agent + path, **options)
        body = response.json()
    except httpx.HTTPError as error:
        raise KvwatchError(f"no agent answers at {agent} ({error}); see --agent") from error
    except UnicodeEncodeError as error:
        raise InputError("an argument is not valid UTF-8") from error
    except ValueError:
        body = None
    if not isinstance(body, dict):
        raise KvwatchError(f"{agent} did not answer as a kvwatch agent does")
    if response.is_success:
        return body
    detail = body.get("detail", "no reason given")
    if response.status_code in (413, 422):
        raise InputError(str(detail))
    raise KvwatchError(f"refused ({response.status_code}): {detail}")


def _token(file: Path | None) -> str:
    token = "" if file else os.environ.get("KVWATCH_TOKEN", "").strip()
    if not token:
        path = file or credentials.token_path(Folder.from_environment(), credentials.ADMIN)
        try:
            token = path.read_text(encoding="utf-8-sig", errors="replace").strip()
        except OSError as error:
            kind = InputError if file else KvwatchError
            raise kind(
                f"cannot read the admin token in {path}: {error.strerror};"
                " set KVWATCH_DIR, KVWATCH_TOKEN or --token-file"
            ) from error
    if not (token and token.isascii() and token.isprintable()):
        raise InputError("the admin token must be one line of ASCII")
    return token


def _user() -> str:
    try:
        return os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):  # a container user with no name
        return f"uid {os.getuid()}"
