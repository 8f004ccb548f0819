"""Runs the fault scenarios and healthy traffic on every lab, and writes the docs' support table.

`python -m tests.engine.matrix 0.5.22` runs one lab, and rewrites its row alone.
"""

import re
import subprocess
import sys
from xml.etree import ElementTree

from tests import tables
from tests.engine.installs import CHECKOUT
from tests.engine.setups import SETUPS

RESULTS = CHECKOUT / "build" / "matrix"
PAGE = CHECKOUT / "docs" / "evidence" / "versions.md"
_FILES = ("healthy", "bad_transfers", "harm", "ledger", "mix_ups", "tiers", "inside")
# What is shown -> what the names of its tests contain. A test counts for the first that it fits.
_SHOWN = {
    "Harm without hooks": ("test_harm",),
    "Healthy traffic": ("test_healthy", "a_retracted", "a_healthy"),
    "`checksum_mismatch`": ("wrong_bytes", "wrong-bytes", "a_fault_on_one_rank", "a_wrong_entry"),
    "`unwritten_pages`": (
        *("test_bad_transfers", "without_its_", "a_bad_load", "offloaded", "never_leaves"),
    ),
    "`foreign_page`": ("freeing_a_running", "pages_freed_on", "freed_state"),
    "`late_write`": ("a_late_write",),
    "Mix-ups": ("a_wrong_input", "a_mixed_up"),
    "`double_free`": ("a_double_free",),
    "`unsafe_release`": ("pages_released_before",),
    "`cache_identity`": ("cache_identity", "a_salt"),
    "`request_mismatch`": ("request_mismatch",),
    "Real pools and calls": ("test_inside",),
}
_COLUMNS = [shown for shown in _SHOWN if not shown.startswith("`")]


def run(setup):
    """Gives each test's name, and whether it passed."""
    files = [f"tests/engine/test_{name}.py" for name in _FILES]
    results = RESULTS / f"{setup}.xml"
    results.unlink(missing_ok=True)
    options = ["--verbose", f"--setups={setup}", f"--junitxml={results}"]
    subprocess.run([sys.executable, "-m", "pytest", *files, *options], cwd=CHECKOUT, check=False)
    return {
        f"{case.get('classname')}.{case.get('name')}": not any(
            child.tag in ("failure", "error", "skipped") for child in case
        )
        for case in ElementTree.parse(results).iter("testcase")
    }


def row(setup, results):
    passed = {}
    for name, has_passed in results.items():
        shown = next(shown for shown, parts in _SHOWN.items() if any(p in name for p in parts))
        passed[shown] = passed.get(shown, True) and has_passed
    words = {True: "yes", False: "**FAILED**", None: "-"}
    findings = [
        kind if passed[kind] else f"{kind} **FAILED**"
        for kind in _SHOWN
        if kind in passed and kind not in _COLUMNS
    ]
    return [setup, *(words[passed.get(column)] for column in _COLUMNS), ", ".join(findings)]


def publish(new_row):
    before, table, after = re.split(r"(?<=<!-- matrix -->\n)|(?=<!-- end -->)", PAGE.read_text())
    old_rows = [line[2:-2].split(" | ") for line in table.splitlines()[2:]]
    rows = {cells[0]: cells for cells in (*old_rows, new_row)}
    header = ["Lab", *_COLUMNS, "Faults found"]
    table = tables.markdown(header, [rows[setup] for setup in SETUPS if setup in rows])
    PAGE.write_text(f"{before}{table}\n{after}")


def main(setups):
    if unknown := set(setups) - set(SETUPS):
        sys.exit(f"no such setups: {', '.join(sorted(unknown))}")
    failed = []
    for setup in setups or SETUPS:
        results = run(setup)
        publish(row(setup, results))
        if not (results and all(results.values())):
            failed.append(setup)
    sys.exit(f"failed: {', '.join(failed)}" if failed else None)


if __name__ == "__main__":
    main(sys.argv[1:])
