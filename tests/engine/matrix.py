"""Runs the fault scenarios and healthy traffic on every lab, and writes the docs' support table.

Each lab's results are kept, so `python -m tests.engine.matrix 0.5.22` runs that one again alone.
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
_FILES = ("healthy", "bad_transfers", "harm", "ledger", "tiers", "inside")
# A row -> what the names of its tests contain. A test counts for the first row that it fits.
ROWS = {
    "Without hooks, each scenario does harm": ("test_harm",),
    "Healthy traffic is verified and raises nothing": ("test_healthy", "a_retracted", "a_healthy"),
    "`checksum_mismatch`": ("wrong_bytes", "wrong-bytes", "a_fault_on_one_rank", "a_wrong_entry"),
    "`unwritten_pages`": (
        *("test_bad_transfers", "without_its_", "a_bad_load", "offloaded", "never_leaves"),
    ),
    "`foreign_page`": ("freeing_a_running", "pages_freed_on", "freed_state"),
    "`late_write`": ("a_late_write",),
    "`double_free`": ("a_double_free",),
    "`unsafe_release`": ("pages_released_before",),
    "`cache_identity`": ("cache_identity", "a_salt"),
    "`request_mismatch`": ("request_mismatch",),
    "Real allocators, pools and transports' calls": ("test_inside",),
}


def run(setup):
    files = [f"tests/engine/test_{name}.py" for name in _FILES]
    options = ["--verbose", f"--setups={setup}", f"--junitxml={RESULTS / setup}.xml"]
    subprocess.run([sys.executable, "-m", "pytest", *files, *options], cwd=CHECKOUT, check=False)


def column(setup):
    """Row -> whether all its tests passed. A row with no test on this lab is absent."""
    passed = {}
    for case in ElementTree.parse(RESULTS / f"{setup}.xml").iter("testcase"):
        name = f"{case.get('classname')}.{case.get('name')}"
        row = next(row for row, parts in ROWS.items() if any(part in name for part in parts))
        spoilt = any(child.tag in ("failure", "error", "skipped") for child in case)
        passed[row] = passed.get(row, True) and not spoilt
    return passed


def main(setups):
    if unknown := set(setups) - set(SETUPS):
        sys.exit(f"no such setups: {', '.join(sorted(unknown))}")
    for setup in setups or SETUPS:
        run(setup)
    columns = {setup: column(setup) for setup in SETUPS if (RESULTS / f"{setup}.xml").exists()}
    words = {True: "yes", False: "**FAILED**", None: "-"}
    rows = [[row, *(words[found.get(row)] for found in columns.values())] for row in ROWS]
    table = tables.markdown(["", *columns], rows) + "\n"
    print(table)
    if len(columns) == len(SETUPS):
        page = re.sub(
            r"(?s)(?<=<!-- matrix -->\n).*(?=<!-- end -->)", lambda _: table, PAGE.read_text()
        )
        PAGE.write_text(page)
    sys.exit(not all(found and all(found.values()) for found in columns.values()))


if __name__ == "__main__":
    main(sys.argv[1:])
