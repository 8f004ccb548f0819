"""An engine that starts under a latch comes up and stays up, behind each of SGLang's front ends."""

import concurrent.futures
import json
import subprocess
from dataclasses import replace
from pathlib import Path

import httpx
import pytest

from kvwatch.core import records
from kvwatch.core.control import Control, Latch
from kvwatch.core.folder import Folder, write_atomically
from kvwatch.engine_hooks.runtime.control_watcher import REFUSAL
from kvwatch.engines.model import UNIFIED
from kvwatch.lab.cluster import MODEL, LabSpec
from kvwatch.lab.faults import Fault
from kvwatch.lab.models import Model
from kvwatch.lab.process import HOST, free_port, wait_until
from tests.engine import test_aborts, traffic
from tests.engine.setups import VERSIONS
from tests.engine.steering import SteeredLab

_SPEC = LabSpec(single_node=True, model=Model.TINY, saves_cpu=True)
_LATCH = Latch(deployment="lab", scope="model", since=0, by="test", reason="test", finding_id=None)
_CLIENTS = Path(__file__).with_name("front_end_clients.py")
WARM_UP = {
    "text": "The capital city of France is",
    "sampling_params": {"temperature": 0, "max_new_tokens": 8},
}


def set_latch(lab, latched, name="control.json"):
    lab.kvwatch_dir().mkdir(exist_ok=True)
    control = Control(latches={MODEL: _LATCH} if latched else {})
    write_atomically(lab.kvwatch_dir() / name, records.encode(control), durable=False)


def new_lab(setup, folder, *flags, latched=True, **changes):
    lab = SteeredLab(replace(_SPEC, sglang=setup, engine_args=flags, **changes), print, folder)
    set_latch(lab, latched)
    return lab


def status(lab, **fields):
    return traffic.post(lab.url(), "/generate", WARM_UP | fields).status_code


def assert_up_and_refusing_until_enabled(lab, reserved_id_status=503):
    health = httpx.get(f"{lab.url()}/health_generate", trust_env=False, timeout=60)
    assert health.status_code == 200
    for fields in ({}, traffic.FAKE, {"routing_key": "kvwatch-admitted"}):
        assert status(lab, **fields) == 503, fields
    assert status(lab, rid="HEALTH_CHECK_1") == reserved_id_status
    set_latch(lab, False)
    wait_until(lambda: status(lab) == 200, "the engine to serve", 30)
    lab.check()
    assert list(Folder(lab.kvwatch_dir()).spool.glob("*.json")) == []


def run_client(lab, name, argument):
    command = [lab.python(), "-I", _CLIENTS, name, argument]
    env = lab.variables(UNIFIED)
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
    answers = [line for line in done.stdout.splitlines() if line.startswith('["')]
    assert answers, done.stdout + done.stderr
    return json.loads(answers[0])


@pytest.mark.setups(*VERSIONS, ci=("0.5.19",))
def test_several_tokenizer_workers(setup, tmp_path):
    patient = {"SGLANG_UVICORN_WORKER_HEALTHCHECK_TIMEOUT": "300"}
    flags = ("--tokenizer-worker-num=2", "--warmups=prefill_shapes")
    with new_lab(setup, tmp_path, *flags, engine_env=patient) as lab:
        log = lab.processes[UNIFIED].output
        wait_until(lambda: lab.check() or log().count("fired up") == 2, "both workers", 300)

        # Without a worker's front door, a stream begins with 200.
        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            assert set(pool.map(lambda _: status(lab, stream=True), range(32))) == {503}
        assert_up_and_refusing_until_enabled(lab)


@pytest.mark.setups(*VERSIONS, ci=("1.0.1",))
def test_the_rust_server(setup, tmp_path):
    with new_lab(setup, tmp_path, engine_env={"SGLANG_RUST_SERVER": "1"}) as lab:
        # It turns a health check's id away itself, before the hooks see it.
        assert_up_and_refusing_until_enabled(lab, reserved_id_status=400)

        all_wait = test_aborts.next_line(lab, UNIFIED, "stalled with 2 waiting")
        lab.inject(Fault.STALL)
        with concurrent.futures.ThreadPoolExecutor() as clients:
            replies = test_aborts.send(clients, lab, [UNIFIED], test_aborts.SHAPES[:2])
            all_wait()
            set_latch(lab, True)
            test_aborts.assert_refused(replies[UNIFIED])


@pytest.mark.setups(*VERSIONS, ci=())
def test_a_latch_during_the_warm_up(setup, tmp_path):
    lab = new_lab(setup, tmp_path, latched=False)
    lab.inject(Fault.STALL)

    def latch_once_it_waits():
        log = tmp_path / f"{UNIFIED}.log"
        wait_until(lambda: log.exists() and "stalled" in log.read_text(), "the warm-up", 300)
        set_latch(lab, True)

    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(latch_once_it_waits)
        with lab:
            lab.inject(None)
            assert_up_and_refusing_until_enabled(lab)


@pytest.mark.setups("0.5.19", ci=())
def test_the_grpc_server(setup, tmp_path):
    flags = ("--smg-grpc-mode", f"--smg-http-sidecar-port={free_port()}")
    with new_lab(setup, tmp_path, *flags) as lab:
        address = f"{HOST}:{lab.ports[UNIFIED]}"
        assert run_client(lab, "grpc_client", address) != ["served"]

        set_latch(lab, False)
        wait_until(lambda: run_client(lab, "grpc_client", address) == ["served"], "an answer", 60)
        lab.check()


@pytest.mark.setups(*VERSIONS, ci=())
def test_an_embedded_engine(setup, tmp_path):
    lab = new_lab(setup, tmp_path)
    set_latch(lab, False, "enabled.json")
    options = {name.replace("-", "_"): value for name, value in lab.options(UNIFIED).items()}

    refused, served = run_client(lab, "embedded", json.dumps(options, default=str))

    assert (REFUSAL in refused, served) == (True, "served")
