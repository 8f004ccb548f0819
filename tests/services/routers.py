"""The real routers, from an environment of their own in the lab's cache."""

import contextlib
import fcntl
import functools
import hashlib
import os
import shutil
import sys
from pathlib import Path

import httpx

from kvwatch.lab.environment import cache_folder
from kvwatch.lab.process import HOST, Process, free_port, uv
from tests.services.nodes import eventually

SGLANG, SMG = "sglang_router", "smg"
PINS = Path(__file__).with_name("routers.txt")


@functools.cache
def _python():
    folder = cache_folder() / f"routers-{hashlib.sha256(PINS.read_bytes()).hexdigest()[:10]}"
    python = folder / "bin" / "python"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_name("routers.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not ((folder / ".complete").exists() and python.exists()):
            shutil.rmtree(folder, ignore_errors=True)
            uv("venv", "--no-project", "--python", sys.executable, folder)
            uv("pip", "install", "--python", python, "--no-deps", "--compile-bytecode", "-r", PINS)
            (folder / ".complete").touch()
    return python


class RealRouter:
    """A context manager. It listens on loopback, and its environment names no cluster or hub."""

    def __init__(self, kind, folder, workers, *flags, host=HOST, port=None, key=None, tls=None):
        self.address = (host, port or free_port())
        self.url = "{}://{}:{}".format("https" if tls else "http", *self.address)
        self._http = httpx.Client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            transport=httpx.HTTPTransport(verify=False),
            timeout=30,
        )
        command = [
            *(_python(), "-m", f"{kind}.launch_router", "--policy", "round_robin"),
            *("--host", host, "--port", str(self.address[1])),
            *("--prometheus-host", HOST, "--prometheus-port", str(free_port())),
            *("--worker-startup-check-interval", "1", "--disable-retries", "--log-level", "warn"),
            *(["--worker-urls", *(worker.url for worker in workers)] if workers else []),
            *(["--api-key", key] if key else []),
            *(["--tls-cert-path", tls[0], "--tls-key-path", tls[1]] if tls else []),
            *(["--disable-tokenizer-autoload"] if kind == SMG else []),
            *map(str, flags),
        ]
        env = {
            "PATH": os.environ["PATH"],
            "HOME": str(folder),
            "HF_HUB_OFFLINE": "1",
            "HF_ENDPOINT": self.url,
        }
        log = folder / "{}-{}-{}.log".format(kind, *self.address)
        self._process = Process(kind, command, env, log)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._http.close()

    def workers(self):
        return self._http.get("/workers").json()["workers"]

    def routed(self):
        """The addresses to which it would send a request."""
        return {w["url"].partition("@")[0] for w in self.workers() if w["is_healthy"]}

    def wait_for(self, *workers):
        def is_so():
            self._process.check()
            with contextlib.suppress(httpx.TransportError):
                return self.routed() == {worker.url for worker in workers}

        eventually(is_so, f"{self.url} to route to {len(workers)} workers")

    def add(self, worker, **spec):
        self._http.post("/workers", json={"url": worker.url} | spec).raise_for_status()

    def remove(self, worker):
        for listed in self.workers():
            if listed["url"].partition("@")[0] == worker.url:
                self._http.delete(f"/workers/{listed['id']}")

    def serves(self, model):
        request = {"model": model, "prompt": "a", "max_tokens": 1}
        return self._http.post("/v1/completions", json=request).is_success
