"""Encodings, compression, and lines that a container runtime has cut into parts."""

import gzip
import io

import pytest
from hypothesis import strategies as st

from kvwatch.audit.parts import Parts
from kvwatch.core.messages import InputError
from kvwatch.logs import files
from tests.fuzz import damage
from tests.fuzz.harness import fuzz, refusing

_TEXT = "first line\r\nzweite Zeile: ü\nlast"
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16"]
_FILES = [*(_TEXT.encode(name) for name in _ENCODINGS), gzip.compress(_TEXT.encode(), mtime=0)]


@pytest.fixture
def save(tmp_path):
    def save(content):
        (tmp_path / "log").write_bytes(content)
        return str(tmp_path / "log")

    return save


@fuzz(
    text=st.text(st.characters(codec="utf-8") | st.sampled_from("\r\n"), max_size=20),
    encoding=st.sampled_from(_ENCODINGS),
    pack=st.sampled_from([bytes, gzip.compress]),
    block_bytes=st.integers(1, 64),
)
def test_lines_survive_wherever_a_block_ends(save, monkeypatch, text, encoding, pack, block_bytes):
    monkeypatch.setattr(files, "_BLOCK_BYTES", block_bytes)
    text = "a plain start " * 5 + text

    lines = files.lines(save(pack(text.encode(encoding))))

    assert list(lines) == list(io.StringIO(text, newline=""))


@fuzz(content=damage.spliced(*_FILES, b"PK\3\4") | st.binary())
def test_any_file_is_refused_or_gives_whole_lines(save, content):
    with refusing(InputError):
        lines = list(files.lines(save(content)))

        assert lines == list(io.StringIO("".join(lines).encode().decode(), newline=""))


@fuzz(
    pieces=st.lists(st.text("ab :[]{}", max_size=5), min_size=1, max_size=4),
    between=damage.spliced("2026-08-27T10:00:00Z stderr P a").filter(lambda s: "stdout" not in s),
)
def test_a_line_in_parts_is_joined_whatever_the_other_stream_says_meanwhile(pieces, between):
    parts, prefix = Parts(), "2026-08-27T10:00:00Z stdout"
    for piece in ["!", *pieces[:-1]]:
        assert parts.join_line(f"{prefix} P {piece}") is None
        parts.join_line(between)

    assert parts.join_line(f"{prefix} F {pieces[-1]}") == f"{prefix} F !{''.join(pieces)}"
