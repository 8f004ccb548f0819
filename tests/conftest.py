import contextlib
import sys
from types import SimpleNamespace

import pytest

# The GPU tests do not need it.
with contextlib.suppress(ImportError):
    from hypothesis import settings

    settings.register_profile(
        "seeded", derandomize=True, max_examples=60, deadline=None, database=None
    )
    settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--setups",
        help="`all`, or a list of the real-engine tests' labs; see tests/engine/setups.py",
    )


@pytest.fixture(autouse=True)
def _no_real_deployment(monkeypatch, tmp_path):
    """No test may reach a folder, agent or secret that the developer's shell points at."""
    monkeypatch.setenv("KVWATCH_DIR", str(tmp_path / "default-folder"))
    for name in (
        "MODE",
        "CHECKSUM",
        "LEDGER",
        "SCRUB",
        "SWEEP_PAGES",
        "AGENT",
        "TOKEN",
        "API_KEY",
        "CANARY_KEY",
        "ASSUME_VERSION",
    ):
        monkeypatch.delenv(f"KVWATCH_{name}", raising=False)


@pytest.fixture
def without_sglang(monkeypatch):
    """The two of SGLang's classes that the ledger makes objects of."""
    modules = {
        "sglang.srt.mem_cache.base_prefix_cache": SimpleNamespace(EvictParams=dict),
        "sglang.srt.managers.schedule_batch": SimpleNamespace(FINISH_ABORT=lambda *why: why),
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
