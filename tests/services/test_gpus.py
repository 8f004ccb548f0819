"""The NVML reader as a real process, on NVIDIA's bindings and a fake library."""

import re
import threading

import psutil
import pynvml
import pytest

from kvwatch.agent.inventory.gpu.health import Gpus, GpuWatch
from kvwatch.core.findings import Kind
from tests.services.gpus import GIB, FakeNvml, gpu
from tests.services.monitoring import lint_metrics
from tests.services.nodes import Node, eventually
from tests.unit.agent.node import rank
from tests.unit.samples import MODEL


@pytest.fixture
def nvml(tmp_path, monkeypatch):
    fake = FakeNvml(tmp_path, gpu(0))
    for name, value in fake.env.items():
        monkeypatch.setenv(name, value)
    return fake


def readers():
    return [c for c in psutil.Process().children() if "nvml_reader" in " ".join(c.cmdline())]


def test_a_finding_carries_its_gpu_and_neither_a_lost_one_nor_a_hang_holds_up_the_switch(
    tmp_path, stack
):
    older = gpu(0, retired=[2, 1], retirement_pending=0)
    del older["rows"], older["ecc"]
    failing = gpu(1, ecc=[7, 1], rows=[1, 2, 1, 0], processes=[[4242, 60 * GIB]])
    nvml = FakeNvml(tmp_path, older, failing, xids=[[1, 48], [0, 31]])
    node = stack.enter_context(Node(tmp_path, "node", env=nvml.env))
    facts = rank(node.folder, gpu=failing["uuid"], pid=4242).facts
    eventually(lambda: any(g["xids"] for g in node.status()["gpus"]), "the Xids")
    eventually(lambda: node.status()["engines"], "the rank")

    node.find(MODEL, Kind.CHECKSUM_MISMATCH, engine=facts.engine, rank=0)
    eventually(node.findings, "the finding")
    health, metrics = node.findings()[0]["gpu"], node.get("/metrics").text
    assert health["faults"] == ["uncorrected_ecc", "repair_pending", "xid"]
    assert (health["index"], health["remapped_rows"], health["xids"]) == (1, 3, {"48": 1})
    first = node.status()["gpus"][0]
    assert (first["faults"], first["retired_pages"], first["ecc_corrected"]) == ([], 3, None)
    (memory,) = re.findall(r'^kvwatch_gpu_engine_memory_bytes\{.*gpu="1".* (.*)', metrics, re.M)
    assert (float(memory), lint_metrics(metrics)) == (60 * GIB, ("", 0))

    nvml.set(gpus=[older, failing | {"lost": True}])
    eventually(lambda: "lost" in node.status()["gpus"][1]["faults"], "the loss")
    assert node.status()["gpus"][1]["uuid"] == failing["uuid"]
    nvml.set(gpus=[older | {"hangs": True}, failing])
    node.find(MODEL, engine=facts.engine, rank=0)
    eventually(lambda: node.refuses(MODEL), "the latch")


@pytest.mark.parametrize(
    ("mishap", "problem"),
    [
        ({"hangs": True}, "a call has not returned for 0.5 s"),
        ({"crashes": True}, "its reader crashed"),
    ],
)
def test_a_reader_that_hangs_or_crashes_is_reported_and_ended(nvml, mishap, problem):
    gpus = Gpus()
    watch = GpuWatch(gpus)
    follower = threading.Thread(target=watch.follow, daemon=True)
    follower.start()
    eventually(gpus.all, "a reading")

    watch.hung_after_s = 0.5
    seen = gpus.all()[0].time
    eventually(lambda: gpus.all()[0].time > seen, "another reading")
    nvml.set(gpus=[gpu(0, **mishap)])
    follower.join(60)

    assert (gpus.problem, len(gpus.all()), readers()) == (problem, 1, [])


@pytest.mark.parametrize(
    ("error", "problem"),
    [
        (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, None),
        (pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, "RM has detected an NVML/RM version mismatch."),
    ],
)
def test_having_no_nvml_is_no_problem_and_a_broken_one_is(nvml, error, problem):
    gpus = Gpus()
    nvml.set(init=error)

    GpuWatch(gpus).follow()

    assert (gpus.problem, gpus.all()) == (problem, [])
