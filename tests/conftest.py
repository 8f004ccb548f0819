import os
import sys

import pytest
from hypothesis import settings

from tests.rig.sglang_modules import SGLANG_MODULES

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--setups",
        help="`all`, or a list of the real-engine tests' labs; see tests/engine/setups.py",
    )
    parser.addoption(
        "--full", action="store_true", help="run all the cases and counts that CI has no time for"
    )
    parser.addoption("--sglang", default="1.0.1", help="the version under tests/own_faults")


@pytest.fixture(autouse=True)
def _no_real_deployment(monkeypatch, tmp_path):
    """No test may reach a folder, server or secret that the developer's shell points at."""
    for name in list(os.environ):
        is_pointer = name.startswith(("KVWATCH_", "OTEL_", "GRAFANA_", "KUBE"))
        if is_pointer and "KVWATCH_LAB_" not in name:
            monkeypatch.delenv(name)
    monkeypatch.setenv("KVWATCH_DIR", str(tmp_path / "default-folder"))


@pytest.fixture
def without_sglang(monkeypatch):
    for name, module in SGLANG_MODULES.items():
        monkeypatch.setitem(sys.modules, name, module)


@pytest.fixture(scope="session")
def _running():
    """Holds the one lab that a real-engine suite keeps from test to test."""
    running = []
    yield running
    for lab in running:
        lab.close()
