"""The scorecard's later tables: faults on labs of their own, without hooks and with."""

import contextlib
import functools
import time
from collections.abc import Callable
from dataclasses import dataclass

from kvwatch.lab.faults import Fault
from tests.engine import mix_ups, scenarios, tier_scenarios
from tests.engine.deployment import Deployment
from tests.engine.installs import Installs
from tests.engine.setups import SETUPS
from tests.scorecard.bench import Score


@dataclass(frozen=True)
class Row:
    setup: str
    title: str
    # True where ordinary requests cause it.
    fault: Fault | bool
    # Takes a deployment and a fault or None, and gives the customer's answer.
    ask: Callable

    @property
    def cause(self):
        return "ordinary requests" if self.fault is True else f"`{self.fault.value}`"


def _struck(deployment, fault):
    last_stage = deployment.lab.spec.ranks_of(deployment.reader).pp - 1
    return scenarios.beside_a_bystander(deployment, fault, deployment.reader, last_stage or None)[0]


_ON_PREFILL = functools.partial(tier_scenarios.from_storage, role="prefill")
_FREED, _BYTES = (
    (Fault.FREE_LIVE_PAGES, _struck),
    (Fault.WRONG_BYTES, scenarios.with_a_bad_transfer),
)
ROWS = [
    Row("eagle", "EAGLE", *_FREED),
    Row("mtp", "MTP", *_FREED),
    Row("ngram", "N-gram", *_FREED),
    *(
        Row("file", "HiCache", fault, tier_scenarios.from_the_host)
        for fault in (Fault.SKIP_LOAD, Fault.WRONG_HOST_PAGE, Fault.FREED_IN_COPY)
    ),
    Row("file", "Storage", Fault.WRONG_ENTRY, _ON_PREFILL),
    Row("offload", "Decode offload", Fault.FREED_IN_COPY, tier_scenarios.after_an_offload),
    Row("host-receive", "Host receive", Fault.SKIP_LOAD, tier_scenarios.received_on_the_host),
    Row("window", "Sliding window", Fault.FREE_LIVE_STATE, scenarios.before_a_newcomer),
    Row("recurrent", "Recurrent state", Fault.SKIP_STATE_COPY, scenarios.after_its_prefix),
    Row("dsa", "Sparse index", Fault.WRONG_STATE, scenarios.with_a_bad_transfer),
    Row("dp2", "DP attention", *_FREED),
    Row("pp2", "Pipeline", *_FREED),
    Row("pp2", "Pipeline", *_BYTES),
    Row("cp2-to-1", "Context parallelism", *_BYTES),
    Row("tp2-to-1", "Unequal TP", *_BYTES),
    Row("unknown", "Unknown version", *_BYTES),
]
MIX_UPS = [
    Row("single-0.5.19", "KV of embedding overrides", True, mix_ups.after_embedding_overrides),
    Row("single-0.5.19", "Output for a used id", True, mix_ups.with_a_used_id),
    *(
        Row("1.0.1", *row)
        for row in [
            ("Another's first token is sent", Fault.WRONG_FIRST_TOKEN, mix_ups.in_its_prompt),
            ("Another's first token is taken", Fault.WRONG_ROW_READ, mix_ups.as_decode_takes_it),
            (
                "Pages reused before they are sent",
                Fault.EARLY_RELEASE,
                mix_ups.before_another_prompt,
            ),
            ("Another's pages are sent", Fault.WRONG_SOURCE, mix_ups.after_a_cached_prompt),
            ("Old input ids in a prompt", Fault.STALE_PROMPT, mix_ups.in_its_prompt),
            ("Another's input id", Fault.STALE_TOKEN, mix_ups.in_a_step),
            ("Another's pool index", Fault.WRONG_POOL_INDEX, mix_ups.in_a_step),
            ("Another's position", Fault.WRONG_POSITION, mix_ups.in_a_step),
            ("Another's write slot", Fault.WRONG_SLOT, mix_ups.in_a_step),
            ("Another's table entries", Fault.WRONG_TABLE_ENTRY, mix_ups.in_a_step),
            ("Another's sampled id", Fault.WRONG_SAMPLE, mix_ups.in_a_step),
            ("One token is overwritten", Fault.LATE_TOKEN, mix_ups.with_one_token_overwritten),
        ]
    ),
]


def run(chosen, folder, progress):
    """Gives each row with its score without hooks, and that with them."""
    installs = Installs(folder / "installs")
    for setup in dict.fromkeys(row.setup for row in chosen):
        rows = [row for row in chosen if row.setup == setup]
        bare, hooked = (dict.fromkeys(("prefill", "decode"), has) for has in (False, True))
        deployment = Deployment(setup, SETUPS[setup].model, installs, folder / setup, bare)
        with contextlib.closing(deployment):
            rights = [row.ask(deployment, None) for row in rows]
            harms = [row.ask(deployment, row.fault) for row in rows]
            for row, right, harm in zip(rows, rights, harms, strict=True):
                scores = (
                    Score(harm.wrong_tokens(right)),
                    _with_hooks(deployment, hooked, row, right),
                )
                progress(f"{setup}, {row.cause}: {scores}")
                yield row, *scores


def _with_hooks(deployment, hooked, row, right):
    deployment.prepare(hooked)
    began = time.time()
    answer = row.ask(deployment, row.fault)
    kinds = frozenset(finding["kind"] for finding in deployment.findings())
    models = [model for agent in deployment.agents.values() for model in agent.status()["models"]]
    since = [model["latch"]["since"] for model in models if model["latch"]]
    return Score(answer.wrong_tokens(right), kinds, min(since) - began if since else None)
