"""Canary rounds against a real lab, beside other traffic. `make canary` counts them."""

import argparse
import contextlib
import dataclasses
import itertools
import secrets
import statistics
import sys
import threading
import time
from dataclasses import dataclass, replace
from pathlib import Path

import httpx

from kvwatch.canary.model import DEFAULT_SIGNALS, HITS, Options, Signal, Verdict
from kvwatch.canary.rounds import Canary
from kvwatch.engines import discovery
from kvwatch.engines.http import Client
from kvwatch.lab import customers
from kvwatch.lab.cluster import MODEL, LabSpec
from kvwatch.lab.faults import Fault
from tests.engine.steering import SteeredLab

# The incident in small, so that a pool's worth of plants takes a second or two.
SMALL = LabSpec(
    hooks=False,
    saves_cpu=True,
    context_length=704,
    prefill_pool=320,
    decode_pool=768,
    engine_args=("--chunked-prefill-size=192",),
    decode_args=("--num-reserved-decode-tokens=32",),
)
SHORT = Options(short=True)
WITHOUT_ECHO = replace(SHORT, signals=DEFAULT_SIGNALS - {Signal.ECHO})
PLANT_TOKENS = 320
_MOST_CUSTOMERS = 5000


@contextlib.contextmanager
def other_traffic(lab, pause_s=1.0):
    """Customers who come through the router. Gives the list of their statuses."""
    statuses, stop = [], threading.Event()

    def customer():
        for number in range(_MOST_CUSTOMERS):
            try:
                prompt = f"Order {number}:" + " one more parcel," * (1 + number % 5)
                statuses.append(customers.complete(lab.url(), prompt, 4).status)
            except httpx.HTTPError as error:
                statuses.append(type(error).__name__)
            if stop.wait(pause_s):
                return

    thread = threading.Thread(target=customer)
    thread.start()
    try:
        yield statuses
    finally:
        stop.set()
        thread.join()


def one_round(lab, options, *, key=None):
    with contextlib.closing(Client(None)) as client:
        survey = discovery.survey(client, lab.url(), [])
        assert not survey.unreadable
        canary = Canary(client, key or secrets.token_bytes(32))
        return canary.run(MODEL, survey.engines, options, url=lab.url())


@dataclass(frozen=True)
class Trial:
    title: str
    engines: tuple[str, ...]
    options: Options
    rounds: int
    # How many rounds must give a hit. With None, none may, and no customer may see an error.
    hits: int | None = 0
    fault: Fault | None = None


def _alone(signal, tokens):
    return Options(
        signals=frozenset([signal]),
        lengths=(tokens,),
        deep=signal in (Signal.ECHO, Signal.INFLUENCE),
    )


_INCIDENT, _HEALTHY = ("prefill", "decode"), ("prefill2", "decode")
_ROUNDS_ALONE = {
    Signal.ACCEPTANCE: 10,
    Signal.ECHO: 10,
    Signal.INFLUENCE: 5,
    Signal.RECALL: 3,
    Signal.TIMING: 3,
}
_OLD = {
    "incident": Trial("The incident", _INCIDENT, SHORT, 20, 19),
    "two-decodes": Trial("With two decode nodes", (*_INCIDENT, "decode2"), SHORT, 20, 19),
    "large-pool": Trial(
        "With a decode pool fifty times the plant",
        ("prefill", "decode2"),
        replace(SHORT, plant_tokens=PLANT_TOKENS),
        20,
        19,
    ),
    "router": Trial("Through the router alone", _INCIDENT, replace(SHORT, direct=False), 10),
    **{
        signal.value: Trial(f"By {signal.value} alone", _INCIDENT, _alone(signal, 640), rounds)
        for signal, rounds in _ROUNDS_ALONE.items()
    },
    "stale": Trial(
        "Half the pages stale, no echo", _HEALTHY, WITHOUT_ECHO, 20, 18, Fault.LOSE_PAGES
    ),
    "healthy-old": Trial("Healthy 0.5.19", _HEALTHY, SHORT, 50, None),
}
_NEW = {
    "healthy-new": Trial("Healthy 1.0.1", _HEALTHY, SHORT, 50, None),
    "short-new": Trial("1.0.1 with the short prefill pool", _INCIDENT, SHORT, 50, None),
}
_EXTRA_POOLS = {"prefill2": SMALL.decode_pool, "decode2": 50 * PLANT_TOKENS}


def run(lab, trial):
    """Prints the trial's row. Returns whether it met its mark."""
    lab.route(*trial.engines)
    lab.inject(trial.fault)
    results, began = [], time.monotonic()
    with other_traffic(lab) as statuses:
        for _ in range(trial.rounds):
            results.append(one_round(lab, trial.options))
            print(f"{results[-1].verdict.value}: {results[-1].detail}", file=sys.stderr, flush=True)
    lab.inject(None)
    hits = sum(result.verdict in HITS for result in results)
    errors = sum(status != 200 for status in statuses)
    cells = [
        trial.title,
        trial.rounds,
        *(sum(result.verdict is v for result in results) for v in (*HITS, Verdict.INCONCLUSIVE)),
        f"{statistics.median(result.tokens_spent for result in results):,.0f}",
        f"{(time.monotonic() - began) / trial.rounds:.0f}",
        f"{errors} of {len(statuses)}",
    ]
    print("|", " | ".join(map(str, cells)), "|", flush=True)
    return not (hits or errors) if trial.hits is None else hits >= trial.hits


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trials", nargs="*", help=f"any of {', '.join([*_OLD, *_NEW])}")
    parser.add_argument("--folder", type=Path, help="keep the engines' logs here")
    arguments = parser.parse_args()
    names, met = arguments.trials or [*_OLD, *_NEW], []
    if unknown := set(names) - {*_OLD, *_NEW}:
        parser.error(f"no such trials: {sorted(unknown)}")
    print("| Lab | Rounds | Leak | Anomaly | Inconclusive | Tokens | Seconds | Customers' errors |")
    print("|---" * 8 + "|")
    for version, known in (("0.5.19", _OLD), ("1.0.1", _NEW)):
        if trials := [known[name] for name in names if name in known]:
            spec = dataclasses.replace(SMALL, sglang=version)
            with SteeredLab(
                spec, lambda text: print(text, file=sys.stderr), arguments.folder
            ) as lab:
                used = set(itertools.chain(*(trial.engines for trial in trials)))
                lab.add({name: pool for name, pool in _EXTRA_POOLS.items() if name in used})
                met += [run(lab, trial) for trial in trials]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
