"""The hooks' launches, and their time in a step, on a real vLLM whose model computes nothing."""

import json
import tempfile
from pathlib import Path

from benchmarks.measures import Row, show
from kvwatch.cli.output import note
from kvwatch.lab.models import Model
from kvwatch.lab.vllm.cluster import VllmLab, VllmSpec

_PROGRAM = Path(__file__).with_name("inside_vllm.py")


def _rows(*arguments: str) -> list[Row]:
    env = {"PYTHONPATH": str(Path(__file__).parents[1])}
    spec = VllmSpec(model=Model.TINY_QWEN, saves_cpu=True, engine_env=env)
    with tempfile.TemporaryDirectory() as folder:
        output = VllmLab(spec, note, Path(folder)).embed(_PROGRAM, *arguments)
    (found,) = (line for line in output.splitlines() if line.startswith("ROWS "))
    return [Row(*cells) for cells in json.loads(found.removeprefix("ROWS "))]


if __name__ == "__main__":
    show([*_rows("counts"), *_rows("step", "1"), *_rows("step", "2")])
