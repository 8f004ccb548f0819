"""`kvwatch audit` on a million records, against a bare parse of the same file, in CPU time."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from kvwatch.cli import output

_LIMIT = 681_274
_LONG_ONE_IN = 1000
_REFUSED_ONE_IN = 50
_TARGET = 3.0
_REPEATS = 3


@dataclass(frozen=True)
class Format:
    name: str
    header: str
    # Gets the request's number and its prompt's length, which is 0 if it was refused.
    line: Callable[[int, int], str]
    # The least that a program must do to get each record's count. `file` is open.
    bare: str
    between: str = "\n"
    footer: str = "\n"


def _completion(n: int, tokens: int, indent: int | None = None) -> str:
    usage = {"prompt_tokens": tokens, "completion_tokens": 52, "total_tokens": tokens + 52}
    record = {"id": f"cmpl-{n:032x}", "created": 1_788_257_700 + n, "model": "glm-5.3"}
    end = {"status": 200, "usage": usage} if tokens else {"status": 429, "usage": None}
    return json.dumps(record | {"user": f"tenant-{n % 97}"} | end, indent=indent)


def _row(n: int, tokens: int) -> str:
    end = f"200,{tokens},52" if tokens else "429,,"
    return f"2026-09-01T10:15:00Z,{n:032x},tenant-{n % 97},glm-5.3,{end}"


def _finished(n: int, tokens: int) -> dict[str, object]:
    meta = {"id": f"{n:032x}", "finish_reason": {"type": "stop"}, "prompt_tokens": tokens}
    meta |= {"completion_tokens": 52, "response_sent_to_client_ts": 1_788_257_700.5 + n}
    if not tokens:
        abort = {"type": "abort", "status_code": 503}
        meta |= {"finish_reason": abort, "prompt_tokens": 40, "completion_tokens": 0}
    obj = {"rid": meta["id"], "text": "Summarise this. " * 20, "stream": False, "bootstrap_room": n}
    return {"obj": obj, "out": {"text": "Here is a summary. " * 8, "meta_info": meta}}


def _sglang_json(n: int, tokens: int) -> str:
    event = {"timestamp": "2026-09-01T10:15:00.500000", "event": "request.finished"}
    return f"[2026-09-01 10:15:00] {json.dumps(event | _finished(n, tokens))}"


def _sglang_text(n: int, tokens: int) -> str:
    return "[2026-09-01 10:15:00] Finish: obj={obj}, out={out}".format(**_finished(n, tokens))


FORMATS = (
    Format(
        "CSV",
        "timestamp,request_id,tenant,model,status,prompt_tokens,completion_tokens\n",
        _row,
        "import csv\nfor row in csv.reader(file): pass",
    ),
    Format("JSON Lines", "", _completion, "import json\nfor line in file: json.loads(line)"),
    Format(
        "One JSON array",
        "[",
        _completion,
        "import ijson\nfor record in ijson.items(file.buffer, 'item', use_float=True): pass",
        between=", ",
        footer="]",
    ),
    Format(
        "Indented, in an envelope",
        '{"success": true, "result": {"rows": [\n',
        lambda n, tokens: textwrap.indent(_completion(n, tokens, indent=2), "  "),
        "import ijson\nfor r in ijson.items(file.buffer, 'result.rows.item', use_float=True): pass",
        between=",\n",
        footer="\n]}}\n",
    ),
    Format(
        "JSON in CSV cells",
        "@timestamp,@message\n",
        lambda n, tokens: '2026-09-01 10:15:00,"' + _completion(n, tokens).replace('"', '""') + '"',
        "import csv, json\nnext(file)\nfor row in csv.reader(file): json.loads(row[1])",
    ),
    Format(
        "JSON in strings",
        "",
        lambda n, tokens: json.dumps({"timestamp": n, "message": _completion(n, tokens)}),
        "import json\nfor line in file: json.loads(json.loads(line)['message'])",
    ),
    Format("SGLang, JSON", "", _sglang_json, "import json\nfor l in file: json.loads(l[22:])"),
    Format(
        "SGLang, text",
        "",
        _sglang_text,
        "import re\nfind = re.compile(r\"'prompt_tokens': (\\d+)\").search\n"
        "for line in file: int(find(line)[1])",
    ),
)


def _write(path: Path, kind: Format, lines: int) -> None:
    with path.open("w") as file:
        file.write(kind.header)
        for n in range(lines):
            tokens = 700_000 + n if n % _LONG_ONE_IN == 0 else 10 + n % 90_000
            tokens *= n % _REFUSED_ONE_IN != 1
            file.write(kind.line(n, tokens) + (kind.between if n + 1 < lines else kind.footer))


def _measure(*arguments: str | Path) -> tuple[float, float, bytes]:
    """CPU seconds, peak megabytes and output of a Python process, its start-up included."""
    child = subprocess.Popen(
        [sys.executable, *arguments], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    )
    assert child.stdout
    printed = child.stdout.read()
    usage = os.wait4(child.pid, 0)[2]
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, printed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, default=1_000_000)
    parser.add_argument("--only", default="", help="the formats whose name holds this")
    options = parser.parse_args()
    lines, rows = options.lines, []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "requests"
        audit = ("-m", "kvwatch", "audit", path, f"--limit={_LIMIT}", "--json")
        for kind in (kind for kind in FORMATS if options.only in kind.name):
            _write(path, kind, lines // 10)
            small_mb = _measure(*audit)[1]
            _write(path, kind, lines)
            bare = ("-c", f"file = open({str(path)!r}, newline='')\n{kind.bare}")
            runs = [(_measure(*bare), _measure(*audit)) for _ in range(_REPEATS)]
            bare_s, (audit_s, mb, printed) = min(r[0][0] for r in runs), min(r[1] for r in runs)
            found = json.loads(printed)
            assert (found["requests"], found["count"]) == (lines, -(-lines // _LONG_ONE_IN)), (
                kind.name
            )
            assert found["complete"], kind.name
            ratio = audit_s / bare_s
            verdict = "met" if ratio <= _TARGET else "MISSED"
            times = (f"{bare_s:.2f} s", f"{audit_s:.2f} s", f"{ratio:.2f} ({verdict})")
            rows.append((kind.name, *times, f"{small_mb:.0f} MB", f"{mb:.0f} MB"))
    columns = ["Format", "Bare parse", "Audit", f"Ratio (target {_TARGET:g})"]
    output.table([*columns, "Memory, a tenth of the records", "Memory"], rows)


if __name__ == "__main__":
    main()
