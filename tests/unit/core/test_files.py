import os
import stat

import pytest

from kvwatch.core import records
from kvwatch.core.control import Control, Latch, Mode
from kvwatch.core.folder import write_atomically
from kvwatch.core.messages import FormatError, printable

CONTROL_V1 = b"""{"format": 1, "mode": "block", "added later": 1, "latches": {"m": {
"deployment": "d", "scope": "model", "since": 5.0, "by": "b", "reason": "r", "finding_id": null,
"added later": 1}}}"""


def test_a_format_1_control_file_opens_whole_and_unknown_fields_are_ignored():
    latch = Latch(deployment="d", scope="model", since=5.0, by="b", reason="r", finding_id=None)

    control = Control.decode(CONTROL_V1)

    assert control == Control(Mode.BLOCK, {"m": latch})
    assert Control.decode(records.encode(control)) == control


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not JSON"),
        (b"\xff\xfe{", "not JSON"),
        (b"[" * 100_000, "not JSON"),
        (b"[]", "not a JSON object"),
        (b'{"format": 2}', "format 2"),
        (b'{"format": 1, "mode": null}', "latches"),
        (b'{"format": 1, "mode": "loud", "latches": {}}', "loud"),
        (b'{"format": 1, "mode": null, "latches": {"m": 1}}', "missing or wrong"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_a_damaged_control_file_names_its_fault(content, cause):
    with pytest.raises(FormatError, match=cause):
        Control.decode(content)


def test_a_failed_write_leaves_the_old_content_and_no_litter(tmp_path, monkeypatch):
    path = tmp_path / "file"
    write_atomically(path, b"old", durable=True)

    def full_disk(_descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        write_atomically(path, b"new", durable=True)

    assert [(p.name, p.read_bytes()) for p in tmp_path.iterdir()] == [("file", b"old")]


def test_the_shared_folder_is_closed_to_other_users(folder):
    for path in (folder.root, folder.spool, folder.engines):
        assert stat.S_IMODE(path.stat().st_mode) == 0o2770


def test_an_engine_name_cannot_leave_the_folder(folder):
    assert folder.report("../../etc:1", 0).parent == folder.engines


def test_a_clients_text_loses_its_control_characters_and_its_excess():
    assert printable("a\x1b[2J\n\ud800é") == "a\ufffd[2J\ufffd\ufffdé"
    assert printable("x" * 1000) == "x" * 200
