"""No text from outside can drive the terminal that shows a log, or forge a line of it."""

import json
import subprocess
import sys

import pytest

from kvwatch.core.control import Mode
from kvwatch.core.findings import Kind
from kvwatch.engine_hooks.runtime.reporter import Reporter

FOREIGN = "a\x1b[2J\x9b\x07\r\u202e\nCRITICAL forged é"
_SCRIPT = f"""
import logging, sys, threading
from kvwatch.telemetry import log_format

def fail():
    raise ValueError({FOREIGN!a})

log_format.set_up(log_format.LogFormat(sys.argv[1]))
logging.getLogger("kvwatch").error("found %s", {FOREIGN!a})
logging.getLogger("a library").error({FOREIGN!a})
threading.Thread(target=fail).start()
"""


@pytest.mark.parametrize("form", ["text", "json"])
def test_messages_and_tracebacks_have_no_control_code_and_forge_no_record(form):
    done = subprocess.run([sys.executable, "-Xutf8", "-c", _SCRIPT, form], capture_output=True)

    lines = done.stderr.decode().rstrip("\n").split("\n")
    records = [line for line in lines if not line.startswith(" ")]
    assert all(map(str.isprintable, lines))
    assert len(records) == 3
    if form == "json":
        assert json.loads(records[0])["message"] == f"found {FOREIGN}"
    else:
        assert records[0].endswith("CRITICAL forged é")


def test_a_findings_detail_has_no_control_code_in_the_engines_own_log(folder, caplog):
    Reporter(folder, Mode.ENFORCE).report(Kind.BLIND, FOREIGN)

    assert [message.isprintable() for message in caplog.messages] == [True]
