"""Real HAProxy, with the backend that the manual gives."""

import contextlib
import re
from pathlib import Path

import httpx

from kvwatch.lab.process import HOST, free_port
from tests.services.nodes import eventually
from tests.services.programs import debian

_MANUAL = Path(__file__).parents[2] / "docs" / "operations.md"


@contextlib.contextmanager
def haproxy(folder, model, engine_url, agent_url):
    """Yields its address."""
    (backend,) = re.findall(r"```haproxy\n(.*?)```", _MANUAL.read_text(encoding="utf-8"), re.S)
    for example, real in {
        "19711": str(free_port()),
        "10.0.0.1:30000": httpx.URL(engine_url).netloc.decode(),
        "10.0.0.1:19710": httpx.URL(agent_url).netloc.decode(),
        "MODEL": model,
    }.items():
        backend = backend.replace(example, real)
    assert set(re.findall(r"\d+\.\d+\.\d+\.\d+", backend)) == {HOST}
    address, file = f"{HOST}:{free_port()}", folder / "haproxy.cfg"
    file.write_text(
        "global\n  maxconn 100\n"
        "defaults\n  mode http\n  timeout connect 5s\n  timeout client 5m\n  timeout server 5m\n"
        f"frontend customers\n  bind {address}\n  monitor-uri /up\n  default_backend engines\n"
        + backend
    )
    process = debian("haproxy", "haproxy").start("-db", "-f", file, log=folder / "haproxy.log")

    def is_up():
        process.check()
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"http://{address}/up", trust_env=False, verify=False).is_success

    try:
        eventually(is_up, "HAProxy to start")
        yield f"http://{address}"
    finally:
        process.kill()
