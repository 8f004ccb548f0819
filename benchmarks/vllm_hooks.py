"""The hooks' launches, and their time in a step, on a real vLLM whose model computes nothing."""

import json
import tempfile
from pathlib import Path

from benchmarks import engines
from benchmarks.measures import Row, show
from kvwatch.lab.models import Model
from kvwatch.lab.vllm.cluster import VllmSpec

_PROGRAM = Path(__file__).with_name("inside_vllm.py")


def _rows(*arguments: str, **env: str) -> list[Row]:
    env["PYTHONPATH"] = str(Path(__file__).parents[1])
    spec = VllmSpec(model=Model.TINY_QWEN, saves_cpu=True)
    with tempfile.TemporaryDirectory() as folder:
        output = engines.lab_of(spec, Path(folder), **env).embed(_PROGRAM, *arguments)
    (found,) = (line for line in output.splitlines() if line.startswith("ROWS "))
    return [Row(*cells) for cells in json.loads(found.removeprefix("ROWS "))]


if __name__ == "__main__":
    show(_rows("counts"))
    # The last has a GPU's budget, as the core chooses and compares the swept pages there too.
    show([*_rows("step", "1"), *_rows("step", "2"), *_rows("step", "1", KVWATCH_SWEEP_PAGES="512")])
