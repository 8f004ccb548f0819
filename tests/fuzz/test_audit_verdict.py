"""Known requests in random wrappings: exit 0 never comes when an exposure was put in."""

import contextlib
import csv
import gzip
import io
import json
import random
import re

import pytest
from hypothesis import strategies as st

from kvwatch.audit import json_stream, report
from kvwatch.audit.exposure import Exposure
from kvwatch.audit.scan import scan
from kvwatch.core.messages import InputError
from kvwatch.logs import files
from tests.fuzz.harness import fuzz
from tests.unit.audit.test_exports import AT, flat, request, sglang

LIMIT = 1000
_KEYS = ["data", "rows", "result", "hits", "items", "logs", "x", "Records", "value"]
_TEXT_KEYS = ["message", "log", "line", "textPayload", "_raw", "anything"]
_PREFIXES = [
    "",
    f"{AT} ",
    f"{AT} stdout F ",
    "gw-1  | ",
    "[pod/a/b] ",
    "(Proxy pid=7) ",
    "a.log:3:",
]
_RECORDS = [
    request,
    flat,
    lambda rid, n: {
        "id": rid,
        "model": "glm",
        "usage": {"input_tokens": 1, "cached_tokens": n - 1},
    },
    lambda rid, n: {"req_id": rid, "http": {"status_code": 499}, "tokensIn": n, "tokensOut": 3},
    lambda rid, n: flat(rid, str(n)) | {"attempts": [{"status": 503, "error": "busy"}]},
]


def _without_count(record):
    counts = {"usage", "prompt_tokens", "tokensIn"}
    return {key: value for key, value in record.items() if key not in counts}


def _blanked(record, blank):
    return {key: record[key] if key in _without_count(record) else blank for key in record}


def _item(rng, record):
    """A record, or a line of text, in up to two wrappers."""
    for key in rng.choices(_TEXT_KEYS, k=rng.randrange(3)):
        if isinstance(record, str) or rng.random() < 0.5:
            record = rng.choice(_PREFIXES) + _line(record)
        record = {"timestamp": AT, key: record, "host": "gw-1"}
    return record


def _line(item):
    return item if isinstance(item, str) else json.dumps(item)


def _as_lines(rng, items):
    prefix = rng.choice(_PREFIXES)
    return "".join(f"{prefix}{_line(item)}\n" for item in items)


def _as_document(rng, items):
    for key in rng.choices(_KEYS, k=rng.randrange(4)):
        fields = [(key, items), *rng.sample([("success", True), ("took", 3), ("errors", [])], 2)]
        items = dict(rng.sample(fields, 3))
        items = [items] if rng.random() < 0.3 else items
    return json.dumps(items, indent=rng.choice([None, 0, 2])) + rng.choice(["", "\n"])


def _as_cells(rng, items):
    out = io.StringIO()
    rows = [["time", rng.choice(_TEXT_KEYS)], *([AT, _line(item)] for item in items)]
    csv.writer(out, delimiter=rng.choice(",;\t")).writerows(rows)
    return out.getvalue()


def _log(rng, lengths, *, drop=False):
    kind = rng.choice([*_RECORDS, sglang][: len(_RECORDS) + (not drop)])
    records = [kind(f"r{n}", tokens) for n, tokens in enumerate(lengths)]
    for n, tokens in enumerate(lengths):
        if drop and tokens > LIMIT:
            blanks = [_blanked(records[n], blank) for blank in (None, 0, "", "-")]
            records[n] = rng.choice([_without_count(records[n]), *blanks])
    rng.shuffle(records)
    items = [_item(rng, record) for record in records]
    return rng.choice([_as_lines, _as_document, _as_cells])(rng, items)


def _damaged(rng, text):
    """Within the exposure's record, so that a trace of it is left."""
    first, count = text.index("r0"), re.search("777[67]", text).start()
    cut = rng.randrange(min(first, count) + 1, max(first + 2, count + 4))
    # A record that loses only digits of its count is another valid record.
    at = min(cut, count)
    line_end = text.find("\n", at) % (len(text) + 1)
    return rng.choice(
        [
            text[:cut],
            text[:at] + text[line_end:],
            text[:at] + text[line_end + 1 :],
            text[:at] + "\0" * 40 + text[at + 40 :],
        ]
    )


@pytest.fixture
def audit(tmp_path, monkeypatch):
    def audit(rng, text):
        monkeypatch.setattr(json_stream, "HELD_CHARS", rng.choice([100, 1 << 20]))
        monkeypatch.setattr(files, "_BLOCK_BYTES", rng.choice([50, 1 << 18]))
        content = text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"]))
        (tmp_path / "log").write_bytes(rng.choice([bytes, gzip.compress])(content))
        with contextlib.closing(Exposure(LIMIT)) as exposure:
            try:
                scan(str(tmp_path / "log"), exposure, {})
            except InputError:
                return 2, []
            exposure.finish()
            listed = sorted((r.request_id, r.prompt_tokens) for r in exposure.responses())
            return report.exit_status(exposure), listed

    return audit


def _short(rng):
    return [rng.randrange(3, LIMIT + 1) for _ in range(rng.randrange(1, 5))]


seeds = pytest.mark.parametrize("series", range(4))


@seeds
@fuzz(seed=st.integers(0, 2**32))
def test_a_whole_log_gives_exactly_its_exposures(audit, series, seed):
    rng = random.Random(f"{series} {seed}")
    lengths = rng.choice([[], [7777], [LIMIT + 1, 7777]]) + _short(rng)
    exposed = [(f"r{n}", tokens) for n, tokens in enumerate(lengths) if tokens > LIMIT]
    text = _log(rng, lengths)

    assert audit(rng, text) == (int(bool(exposed)), exposed), text


@seeds
@fuzz(seed=st.integers(0, 2**32))
def test_an_exposure_whose_count_was_dropped_is_cannot_tell(audit, series, seed):
    rng = random.Random(f"{series} {seed}")
    text = _log(rng, [7777, *_short(rng)], drop=True)

    assert audit(rng, text) == (3, []), text


@seeds
@fuzz(seed=st.integers(0, 2**32))
def test_an_exposure_whose_record_was_damaged_is_never_an_all_clear(audit, series, seed):
    rng = random.Random(f"{series} {seed}")
    text = _log(rng, [7777, *_short(rng)])
    text = _damaged(rng, text)

    assert audit(rng, text)[0], text
