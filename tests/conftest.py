import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--setups",
        default="0.5.19,1.0.1",
        help="the lab setups for the real-engine tests; see tests/engine/deployment.py",
    )


@pytest.fixture(autouse=True)
def _no_real_deployment(monkeypatch, tmp_path):
    """No test may reach a folder, agent or secret that the developer's shell points at."""
    monkeypatch.setenv("KVWATCH_DIR", str(tmp_path / "default-folder"))
    for name in ("MODE", "CHECKSUM", "AGENT", "TOKEN", "API_KEY", "ASSUME_VERSION"):
        monkeypatch.delenv(f"KVWATCH_{name}", raising=False)
