"""A transfer worker without a device of its own must open no CUDA context on GPU 0.

torch's own `cuda.stream` and `cuda.device` run here, over a stand-in for the runtime beneath them.
"""

from types import SimpleNamespace

import pytest
import torch

from kvwatch.detectors.device.streams import CudaStream
from tests.unit.hooks.handoffs import Nodes, Transfer

OURS = torch.device("cuda", 3)


class Runtime:
    """From CUDA 12, selecting a device opens its context, as does any call while it is current."""

    def __init__(self):
        self.contexts, self.current, self.streams = {OURS.index}, 0, {}

    def touch(self):
        self.contexts.add(self.current)

    def exchange_device(self, index):
        before = self.maybe_exchange_device(index)
        if index >= 0:
            self.touch()
        return before

    def maybe_exchange_device(self, index):
        """torch puts off selecting a device that has no context yet."""
        if index < 0:
            return -1
        before, self.current = self.current, index
        return before

    def new_stream(self, device, priority=0):
        return SimpleNamespace(device=device, priority=priority, record_event=self.record_event)

    def current_stream(self, device=None):
        index = self.current if device is None else device.index
        return self.streams.setdefault(index, self.new_stream(torch.device("cuda", index)))

    def set_stream(self, stream):
        self.exchange_device(stream.device.index)
        self.streams[self.current] = stream

    def record_event(self):
        return SimpleNamespace(query=lambda: bool(self.touch()), synchronize=self.touch)


@pytest.fixture
def runtime(monkeypatch):
    runtime, empty = Runtime(), torch.empty

    def pinned(tensor):
        runtime.touch()
        return SimpleNamespace(to=lambda *_, **__: tensor)

    def allocate(*size, pin_memory=False, **options):
        if pin_memory:
            runtime.touch()
        return empty(*size, **options)

    for name, stand_in in {
        "_exchange_device": runtime.exchange_device,
        "_maybe_exchange_device": runtime.maybe_exchange_device,
        "_get_device_index": lambda device, *_, **__: getattr(
            device, "index", runtime.current if device is None else device
        ),
        "current_stream": runtime.current_stream,
        "set_stream": runtime.set_stream,
        "Stream": runtime.new_stream,
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(torch.Tensor, "pin_memory", pinned)
    monkeypatch.setattr(torch, "empty", allocate)
    return runtime


def test_torchs_stream_context_alone_opens_a_context_on_gpu_0(runtime):
    with torch.cuda.stream(runtime.new_stream(OURS)):
        assert runtime.contexts == {OURS.index}

    assert runtime.contexts == {0, OURS.index}


def test_a_worker_hashes_a_handoff_on_its_own_gpu_alone_and_leaves_its_thread_as_it_was(runtime):
    nodes = Nodes(state="mamba")
    nodes.prefill.buffers.stream = CudaStream(OURS)

    Transfer(nodes).deliver().final_vote()

    assert nodes.handoffs() == {"verified": 1}
    assert runtime.contexts == {OURS.index}
    assert (runtime.current, runtime.current_stream(OURS).priority) == (0, 0)


def test_work_runs_on_the_side_stream_and_its_failure_opens_no_context_either(runtime):
    def work(_upload):
        raise LookupError(runtime.current, runtime.current_stream().priority)

    with pytest.raises(LookupError, match=r"\(3, -1\)"):
        CudaStream(OURS).submit(work)

    assert runtime.contexts == {OURS.index}
