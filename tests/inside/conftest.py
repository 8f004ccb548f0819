"""Tests of SGLang's real classes. They run inside a lab's environment; see `test_inside.py`."""

import pytest


@pytest.fixture(scope="session", autouse=True)
def _configured():
    """The pools read the engine's options."""
    from sglang.srt.runtime_context import get_context

    with get_context().override_server_args(device="cpu"):
        yield
