"""`kvwatch check`'s memory on long logs, at two sizes, and its time against a bare parse."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from kvwatch.cli import output

_REPEATS = 3
_PODS = ("prefill-0", "prefill-1", "decode-0")
# The least that a program must do to see every line. `file` is open.
_BARE = {
    "text": "import re\nfor line in file: re.search('server_args|max_total', line)",
    "JSON Lines": "import json\nfor line in file: json.loads(line)",
    "one JSON array": "import ijson\nfor item in ijson.items(file.buffer, 'events.item'): pass",
}


def _lines(count: int) -> Iterator[tuple[str, str]]:
    """Three sound engines start. Of the lines that follow, every other one is a batch's."""
    for pod in _PODS:
        options = {"served_model_name": "glm", "page_size": 64, "disaggregation_mode": pod[:-2]}
        yield pod, f"[2026-08-27 10:00:00] server_args={options}"
        yield pod, "[2026-08-27 10:01:00 TP0] max_total_num_tokens=9000, context_len=4096, a=1"
    for n in range(count):
        at = time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(1_788_000_000 + n // 20))
        batch = f"[{at} TP0] Prefill batch, #new-seq: 1, #new-token: {n % 8192}, #cached-token: 0"
        request = f'[{at}] INFO:     192.0.2.9:{n % 60_000} - "POST /generate HTTP/1.1" 200 OK'
        yield _PODS[n % 3], batch if n % 2 else request


def _write(form: str, path: Path, count: int) -> None:
    is_array = form == "one JSON array"
    with path.open("w") as file:
        file.write('{"events": [' if is_array else "")
        for n, (pod, line) in enumerate(_lines(count)):
            record = json.dumps({"id": f"{n:020}", "stream": pod, "message": line})
            if is_array:
                file.write(f",{record}" if n else record)
            else:
                file.write(f"[pod/{pod}/sglang] {line}\n" if form == "text" else f"{record}\n")
        file.write("]}" if is_array else "")


def _cost(*arguments: str) -> tuple[float, float]:
    """CPU seconds and peak MiB."""
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{arguments} ended with status {status}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, default=1_000_000)
    count, rows = parser.parse_args().lines, []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "log"
        check = ("-m", "kvwatch", "check", "--engine", str(path), "--assume-version", "1.0.1")
        for form, bare in _BARE.items():
            _write(form, path, count // 5)
            _, fifth_mib = _cost(*check)
            _write(form, path, count)
            parse = ("-c", f"file = open({str(path)!r})\n{bare}")
            runs = [(_cost(*check), _cost(*parse)) for _ in range(_REPEATS)]
            (seconds, mib), (bare_s, _) = map(min, zip(*runs, strict=True))
            figures = (seconds, seconds / bare_s, mib, mib / fifth_mib)
            rows.append([form, *(f"{figure:.2f}" for figure in figures)])
    output.table(["Form", "CPU s", "To a bare parse", "MiB", "To a fifth of the lines"], rows)


if __name__ == "__main__":
    main()
