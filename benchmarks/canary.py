"""What a million-token probe costs to build, and what it does to the agent's routes.

No engine on a CPU holds such a prompt, so a stub describes itself as one that does.
"""

import asyncio
import http.server
import json
import multiprocessing
import statistics
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import httpx
import psutil

from benchmarks.measures import Row, duration, show
from kvwatch.canary.prompts import Layout, Piece, Prompt, compose
from kvwatch.core import probe_tokens
from kvwatch.lab.agents import LabAgent
from kvwatch.lab.process import HOST, free_port

_TOKENS = 1_048_576
_MOST_S, _MOST_BYTES = 2.0, 200e6
_IDLE_S, _LONGEST_ROUND_S = 5, 120
_INFO = {
    "disaggregation_mode": "null",
    "served_model_name": "large",
    "version": "1.0.1",
    "max_total_num_tokens": 2_040_000,
    "max_req_input_len": _TOKENS - 6,
    "page_size": 64,
    "context_length": _TOKENS,
}


def _ids(text: str) -> tuple[int, ...]:
    return tuple(100_000 + len(word) for word in text.split())


async def _measure(start: str, texts: Sequence[str]) -> list[Piece]:
    return [Piece(text, len(_ids(text)), _ids(text)) for text in (start, *texts)]


def _building(form: str, encode: Callable[[Prompt], object]) -> list[Row]:
    def build() -> None:
        (prompt,) = asyncio.run(compose(_measure, Layout(), _TOKENS))
        assert prompt.tokens == _TOKENS
        encode(prompt)

    began = time.perf_counter()
    build()
    seconds = time.perf_counter() - began
    tracemalloc.start()
    build()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    found, met = (
        f"{duration(seconds)}, {peak / 1e6:.0f} MB",
        seconds < _MOST_S and peak < _MOST_BYTES,
    )
    return [Row(f"Building {_TOKENS:,} tokens, {form}", found, "", "", "2 s, 200 MB", met)]


def _serve(port: int, longest_prompts: Any) -> None:
    class Stub(http.server.BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self._answer(200 if self.path == "/server_info" else 404, _INFO)

        def do_POST(self) -> None:
            body = self.rfile.read(int(self.headers["content-length"]))
            if self.path == "/tokenize":
                self._answer(200, {"tokens": [_ids(text) for text in json.loads(body)["prompt"]]})
                return
            tokens = body[: body.find(b"]")].count(b",") + 1
            longest_prompts.value += tokens > _TOKENS - 64
            meta = {"finish_reason": {}, "prompt_tokens": tokens}
            self._answer(200 if tokens < _TOKENS - 6 else 400, {"text": "", "meta_info": meta})

        def _answer(self, status: int, body: object) -> None:
            self.wfile.write(b"HTTP/1.0 %d -\r\n\r\n%s" % (status, json.dumps(body).encode()))

    http.server.HTTPServer((HOST, port), Stub).serve_forever()


def _latencies(client: httpx.Client, most_s: float, done: Callable[[], object]) -> list[float]:
    seconds, end = [], time.monotonic() + most_s
    while time.monotonic() < end and not done():
        began = time.perf_counter()
        client.get("/readyz/large").raise_for_status()
        seconds.append(time.perf_counter() - began)
        time.sleep(0.005)
    return seconds


def _in_the_agent() -> list[Row]:
    port, sent = free_port(), multiprocessing.Value("i", 0)
    stub = multiprocessing.Process(target=_serve, args=(port, sent))
    with (
        tempfile.TemporaryDirectory() as folder,
        LabAgent(Path(folder, "shared"), "--engine", f"http://{HOST}:{port}") as agent,
        httpx.Client(base_url=agent.url, trust_env=False) as client,
    ):
        process = psutil.Process(agent.process.pid)
        idle, before = _latencies(client, _IDLE_S, bool), process.memory_info().rss
        stub.start()
        try:
            busy = _latencies(
                client, _LONGEST_ROUND_S, lambda: "Canary for" in agent.process.output()
            )
        finally:
            stub.kill()
        status = Path(f"/proc/{process.pid}/status").read_text()
    grown = int(status.partition("VmHWM:")[2].split()[0]) * 1024 - before
    assert sent.value, "the agent sent no long probe"

    def spread(seconds: list[float]) -> str:
        return f"median {duration(statistics.median(seconds))}, worst {duration(max(seconds))}"

    during = f"during a round with {sent.value} such probes"
    ratio = f"{statistics.median(busy) / statistics.median(idle):.1f}x"
    met = grown < _MOST_BYTES
    return [
        Row(f"`/readyz` {during}", spread(busy), f"idle: {spread(idle)}", ratio),
        Row("The agent's peak growth in it", f"{grown / 1e6:.0f} MB", "", "", "200 MB", met),
    ]


def main() -> None:
    signed = _building("as signed ids", lambda p: (probe_tokens.digest(p.ids()), p.ids_json()))
    text = _building("as text", lambda p: json.dumps({"prompt": p.text()}).encode())
    show([*signed, *text, *_in_the_agent()])


if __name__ == "__main__":
    main()
