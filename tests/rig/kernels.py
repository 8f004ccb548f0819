"""Takes a GPU's path on a CPU, under Triton's interpreter, and notes each launch and copy."""

import contextlib
import importlib
import inspect
import os
import re
import sys
from dataclasses import dataclass, field
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from kvwatch.detectors.device import streams

MODULES = (
    *("device.digest_kernels", "device.pass_kernels", "device.block_pass_kernels"),
    "ledger.page_kernels",
)
# These touch no memory on a device.
_FREE = {"empty", "new_empty", "empty_like", "lift_fresh", "_local_scalar_dense"}


@dataclass(frozen=True)
class Form:
    """What Triton compiles a kernel anew for: its arguments' types, and its constants."""

    module: str
    name: str
    types: tuple


@dataclass
class Log:
    # The names of kernels, torch's operations and copies.
    launches: list = field(default_factory=list)
    forms: set = field(default_factory=set)


class _Noted:
    def __init__(self, kernel, log):
        self._kernel, self._log = kernel, log

    def __getitem__(self, grid):
        function = self._kernel.fn

        def launch(*given):
            parameters = inspect.signature(function).parameters.values()
            types = tuple(_type(p, value) for p, value in zip(parameters, given, strict=True))
            self._log.forms.add(Form(function.__module__, function.__name__, types))
            self._log.launches.append(function.__name__)
            with _disable_current_modes():
                self._kernel[grid](*given)

        return launch


def _type(parameter, value):
    if isinstance(value, torch.Tensor):
        return f"*i{8 * value.element_size()}"
    return "i64" if str(parameter.annotation) == "int64" else value


def modules():
    """Triton reads the variable as it is imported, and as a kernel is defined."""
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
        return [importlib.import_module(f"kvwatch.detectors.{name}") for name in MODULES]


def launched_in(module):
    return set(re.findall(r"(?m)^ +(_\w+)\[", inspect.getsource(module)))


@contextlib.contextmanager
def interpreted(row_parts=1):
    """The interpreter takes long over each program, so one is enough for a row."""
    log = Log()

    def noting(name, original):
        def copy(*given):
            log.launches.append(name)
            with _disable_current_modes():
                return original(*given)

        return copy

    class Inline(streams.InlineStream):
        def submit(self, work):
            return streams.Bridge().fetch(work(streams.Bridge().upload))

    with contextlib.ExitStack() as stack:
        patch = lambda *given: stack.enter_context(mock.patch.object(*given))  # noqa: E731
        stack.enter_context(mock.patch.dict(os.environ, TRITON_INTERPRET="1"))
        patch(streams, "has_kernels", lambda _device: True)
        patch(streams.InlineStream, "submit", Inline.submit)
        for name in ("upload", "fetch", "download"):
            patch(streams.Bridge, name, noting(name, getattr(streams.Bridge, name)))
        patch(modules()[1], "PARTS", row_parts)
        for module in modules():
            for name in launched_in(module):
                patch(module, name, _Noted(getattr(module, name), log))
        yield log


class TorchLaunches(TorchDispatchMode):
    """Adds to the log each operation of torch's that the hooks' own code calls."""

    def __init__(self, log):
        super().__init__()
        self._log = log

    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        name, frame = function.overloadpacket.__name__, sys._getframe(1)
        while frame.f_globals["__name__"].startswith("torch"):
            frame = frame.f_back
        is_ours = frame.f_globals["__name__"].startswith("kvwatch.")
        if is_ours and not function.is_view and name not in _FREE:
            self._log.launches.append(name)
        return function(*args, **kwargs or {})
