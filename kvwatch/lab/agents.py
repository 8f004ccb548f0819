"""A real `kvwatch run` process beside a lab's engines."""

import contextlib
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import httpx

from kvwatch.lab.process import HOST, Process, free_port, inherited_env, run, wait_until

_START_TIMEOUT_S = 120


class LabAgent:
    """A context manager. `python` is an interpreter that has kvwatch installed."""

    def __init__(
        self,
        shared: Path,
        *options: str,
        python: str | Path = sys.executable,
        env: Mapping[str, str] | None = None,
    ) -> None:
        self.shared = shared
        # Of `kvwatch run`. A change counts from the next start.
        self.options = options
        self._address = f"{HOST}:{free_port()}"
        self.url = f"http://{self._address}"
        self._kvwatch = [python, "-I", "-m", "kvwatch"]
        self._env = inherited_env() | {"KVWATCH_DIR": str(shared), "KVWATCH_AGENT": self.url}
        self._env |= env or {}

    def __enter__(self) -> "LabAgent":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()

    def start(self) -> None:
        self.launch()
        self.wait_until_up()

    def launch(self) -> None:
        command = [*self._kvwatch, "run", "--listen", self._address, *self.options]
        log = self.shared.with_name(f"{self.shared.name}-agent.log")
        self.process = Process("the agent", command, self._env, log)

    def wait_until_up(self) -> None:
        try:
            wait_until(self._answers, "the agent to start", _START_TIMEOUT_S)
        except BaseException:
            self.process.kill()
            raise

    def get(self, path: str) -> httpx.Response:
        # It is plain HTTP, and loading the system's authorities would take longer than the call.
        return httpx.get(self.url + path, trust_env=False, verify=False, timeout=30)

    def status(self) -> Any:
        return self.get("/v1/status").json()

    def findings(self) -> list[Any]:
        return list(self.get("/v1/findings?limit=1000").json()["findings"])

    def command(self, *arguments: str) -> str:
        """Run a `kvwatch` command against this agent, and return its output."""
        return run(*self._kvwatch, *arguments, env=self._env)

    def wait_for_ranks(self, **expected: object) -> None:
        """Wait until every live rank reports these values, such as `mode="observe"`."""

        def settled() -> bool:
            ranks = [rank for rank in self.status()["engines"] if rank["state"] == "live"]
            return bool(ranks) and all(expected.items() <= rank.items() for rank in ranks)

        wait_until(settled, f"the engines to report {expected}", 30)

    def _answers(self) -> bool:
        self.process.check()
        with contextlib.suppress(httpx.TransportError):
            return self.get("/healthz").is_success
        return False
