"""Runs `tests/inside`, and the kernels' tests, with each SGLang version's own libraries."""

import subprocess

import pytest

from kvwatch.lab import environment
from kvwatch.lab.process import inherited_env, uv
from tests.engine.installs import CHECKOUT
from tests.engine.setups import VERSIONS


@pytest.mark.setups(*VERSIONS, ci=("1.0.1",))
def test_sglangs_real_allocators_pools_and_transports(setup, tmp_path):
    built = environment.build(setup, print)
    python = environment.overlay(tmp_path / "venv", built.python, (), hooks=True)
    pins = CHECKOUT / "requirements" / "pins.txt"
    uv("pip", "install", "--python", python, "--constraint", pins, "pytest", "hypothesis")
    env = inherited_env() | {
        "TRITON_INTERPRET": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "PYTEST_ADDOPTS": "",
        "PYTHONDONTWRITEBYTECODE": "",
    }
    env |= {"LD_LIBRARY_PATH": built.library_path, "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    command = [python, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short"]
    tests = ["tests/inside", "tests/kernels"]

    done = subprocess.run([*command, *tests], cwd=CHECKOUT, env=env, capture_output=True, text=True)

    assert done.returncode == 0, done.stdout + done.stderr
