"""Runs every fault against no protection, the canary alone and the hooks, and prints the tables."""

import argparse
import shutil
import sys
from pathlib import Path

from tests import tables
from tests.scorecard import bench, setups
from tests.scorecard.cases import CASES

_HEADER = [
    *("Fault", "Unprotected: wrong tokens"),
    *("Canary", "Wrong tokens", "Disabled after"),
    *("Hooks", "Wrong tokens", "Disabled after"),
]
_HEALTHY = "healthy"


def _cells(score, is_fault):
    if score.kinds:
        verdict = "caught: " + ", ".join(f"`{kind}`" for kind in sorted(score.kinds))
    else:
        verdict = "**missed**" if score.wrong_tokens else "prevented" if is_fault else "silent"
    disabled = "never" if score.disabled_after_s is None else f"{score.disabled_after_s:.1f} s"
    return verdict, score.wrong_tokens, disabled


def _doubts(name, unprotected, canary, hooks):
    """A miss is a result. These would make the table mean nothing."""
    if name != _HEALTHY and not (unprotected.wrong_tokens and canary.wrong_tokens):
        yield f"{name}: the fault did no harm without hooks"
    if name == _HEALTHY and any(s.kinds or s.wrong_tokens for s in (unprotected, canary, hooks)):
        yield "there was a finding or a wrong token without any fault"


def main():
    labs = list(dict.fromkeys(row.setup for row in (*setups.MIX_UPS, *setups.ROWS)))
    known = [*CASES, *labs]
    parser = argparse.ArgumentParser(prog="python -m tests.scorecard", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(known)}; all by default")
    parser.add_argument("--folder", type=Path, default=Path("build"), help="for the logs")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(known):
        parser.error(f"no such cases or labs: {sorted(unknown)}")
    chosen, folder, doubts = arguments.names or known, arguments.folder.absolute(), []
    if cases := [name for name in CASES if name in chosen]:
        doubts += _plain(cases, folder)
    for title, rows in (("Mechanism", setups.MIX_UPS), ("Set-up", setups.ROWS)):
        if rows := [row for row in rows if row.setup in chosen]:
            doubts += _on_own_labs(title, rows, folder / "scorecard-setups")
    sys.exit("\n".join(doubts) or None)


def progress(text):
    print(text, file=sys.stderr, flush=True)


def _on_own_labs(title, chosen, folder):
    shutil.rmtree(folder, ignore_errors=True)
    scored = list(setups.run(chosen, folder, progress))
    rows = [
        [row.title, row.cause, bare.wrong_tokens, *_cells(hooked, is_fault=True)]
        for row, bare, hooked in scored
    ]
    print(tables.markdown([title, *_HEADER[:2], *_HEADER[-3:]], rows))
    return [
        f"{row.title}: no harm without hooks" for row, bare, _ in scored if not bare.wrong_tokens
    ]


def _plain(cases, parent):
    scores = {name: [] for name in cases}
    for hooks, protections in (
        (False, (bench.Bench.unprotected, bench.Bench.with_canary)),
        (True, (bench.Bench.with_hooks,)),
    ):
        folder = parent / f"scorecard-{'hooks' if hooks else 'bare'}"
        shutil.rmtree(folder, ignore_errors=True)
        with bench.opened(folder, progress, hooks=hooks) as opened:
            for protection in protections:
                for name in scores:
                    scores[name].append(protection(opened, CASES[name]))
                    progress(f"{name}, {protection.__name__}: {scores[name][-1]}")

    rows = [
        [
            *(CASES[name].title, unprotected.wrong_tokens),
            *(cell for score in protected for cell in _cells(score, name != _HEALTHY)),
        ]
        for name, (unprotected, *protected) in scores.items()
    ]
    print(tables.markdown(_HEADER, rows))
    return [doubt for name in scores for doubt in _doubts(name, *scores[name])]


if __name__ == "__main__":
    main()
