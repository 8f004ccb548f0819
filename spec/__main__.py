"""Prints each case's verdict. Exits 1 if one is not as expected, and 2 if Spin gave none."""

import argparse
import sys
import tempfile
from pathlib import Path

from kvwatch.core.messages import KvwatchError
from spec.report import CASES, Report


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m spec", description=__doc__)
    parser.add_argument("--model", choices=CASES, help="only this one")
    parser.add_argument("--traces", action="store_true", help="print the counterexamples too")
    options, problems = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        for name in [options.model] if options.model else CASES:
            try:
                report = Report.of(name, Path(scratch))
            except KvwatchError as error:
                print(error, file=sys.stderr)
                return 2
            print(report.table(traces=options.traces), end="\n\n")
            problems += report.problems
    for problem in problems:
        print(problem, file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
