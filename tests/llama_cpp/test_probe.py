"""`kvwatch probe` against llama.cpp's server, which shares nothing with SGLang."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from kvwatch.lab import environment, process
from kvwatch.lab.process import HOST, Process, free_port, inherited_env, wait_until

CONTEXT = 512
API_KEY = "the-servers-key"


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    program = shutil.which("llama-server")
    assert program, "put llama.cpp's llama-server on the PATH (conda-forge: llama.cpp)"
    folder, port = tmp_path_factory.mktemp("llama"), free_port()
    lab, model = environment.build("1.0.1", print), folder / "smol.gguf"
    process.run(lab.python, Path(__file__).with_name("to_gguf.py"), lab.model, model)
    options = {"model": model, "alias": "smol", "host": HOST, "port": port, "api-key": API_KEY}
    options |= {"ctx-size": CONTEXT, "parallel": 1, "threads": 1}
    flags = [str(part) for name, value in options.items() for part in (f"--{name}", value)]
    server = Process("llama-server", [program, *flags], inherited_env(), folder / "server.log")

    def ready():
        server.check()
        try:
            return httpx.get(f"http://{HOST}:{port}/health", trust_env=False).is_success
        except httpx.TransportError:
            return False

    try:
        wait_until(ready, "llama-server", 120)
        yield f"http://{HOST}:{port}"
    finally:
        server.kill()


def probe(url, *options, api_key=API_KEY):
    command = [sys.executable, "-m", "kvwatch", "probe", url, "--json", *options]
    env = os.environ | {"KVWATCH_API_KEY": api_key}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    return done.returncode, json.loads(done.stdout) if done.stdout else done.stderr


def test_a_round_finds_the_limit_is_clean_and_names_what_the_server_lacks(url):
    status, result = probe(url)

    assert (status, result["verdict"]) == (0, "clean")
    assert CONTEXT - 8 <= result["probes"][0]["prompt_tokens"] < CONTEXT
    assert result["detail"].startswith("by acceptance, recall, timing")
    assert result["detail"].endswith("unsupported: isolation")
    assert "ignores `cache_salt`" in result["probes"][-1]["outcome"]


@pytest.mark.parametrize("api", ["completions", "chat"])
@pytest.mark.parametrize("stream", ["--stream", "--no-stream"])
def test_lengths_are_exact_in_each_dialect(url, api, stream):
    options = ("--api", api, stream, "--signal=timing", "--length=200", "--length=333")

    status, result = probe(url, *options)

    # Timing shows the length that the server itself counted.
    assert (status, [p["prompt_tokens"] for p in result["probes"]]) == (0, [333])


def test_the_deep_signals_run_and_do_not_vouch_for_a_pool_that_they_cannot_see(url):
    options = ("--signal=echo", "--signal=influence", "--length=200", "--plant-tokens=200")

    status, result = probe(url, *options)

    assert status == 3
    assert [(p["signal"], p["verdict"]) for p in result["probes"]] == [
        ("echo", "inconclusive"),
        ("influence", "inconclusive"),
    ]
    assert all("may never have been reused" in p["outcome"] for p in result["probes"])


def test_a_wrong_key_is_named(url):
    status, said = probe(url, "--model=smol", api_key="another")

    assert status == 2
    assert "KVWATCH_API_KEY" in said
