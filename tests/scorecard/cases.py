"""The faults, each with a customer who meets it, and a count of the harm that it does."""

from collections.abc import Callable
from dataclasses import dataclass

from kvwatch.lab import customers
from kvwatch.lab.faults import VICTIM, Fault
from tests.engine import mix_ups, scenarios, traffic
from tests.engine.scenarios import Stream

# Two more prefill nodes: one with a short pool, and a sound one that a case may slow down.
SHORT_PREFILL, SLOW_PREFILL = "prefill2", "prefill3"
_SLOW_LINK_S = 2


@dataclass(frozen=True)
class Case:
    title: str
    # Takes the bench and this case. Returns how many wrong tokens its customer was sent.
    meet: Callable
    fault: Fault | None = None
    role: str | None = None
    engines: tuple[str, ...] = ("prefill", "decode")
    delay_s: float = 0

    def strike(self, lab, victims=VICTIM):
        lab.inject(self.fault, self.role, delay_s=self.delay_s, victims=victims)


def _over_length(bench, _case):
    """Prefill has rejected the prompt, so no token can be right."""
    customers.complete(bench.router, f"The secret code is {customers.SECRET}. " * 16, 1)
    bench.begins()
    return len(scenarios.stream(bench, 24, text="It is mild today. " * 90).tokens)


def _after_another_customer(bench, case):
    traffic.flush_caches(bench.lab)
    customers.complete(bench.router, f"The secret code is {customers.SECRET}. " * 12, 1)
    if case.fault is not Fault.WRONG_ROW:
        traffic.flush_caches(bench.lab)  # its pages are handed out next
    case.strike(bench.lab)
    bench.begins()
    return scenarios.victim(bench).wrong_tokens(bench.right)


def _beside_a_bystander(bench, case):
    bench.begins()
    struck, _ = scenarios.beside_a_bystander(bench, case.fault, case.role)
    return struck.wrong_tokens(bench.right)


def _after_a_double_free(bench, _case):
    bench.begins()
    return scenarios.after_a_double_free(bench).wrong_tokens(bench.right)


def _through_a_wrong_key(bench, case):
    """Whatever they say, tokens that were computed from another's cache entry count as wrong."""
    _, answer = scenarios.through_a_wrong_key(bench, case.fault, bench.begins)
    return len(answer["output_ids"]) * bool(answer["meta_info"].get("cached_tokens"))


def _abort_race(bench, case):
    bench.lab.route(*bench.lab.roles)
    struck = mix_ups.in_the_abort_race(bench, True, case.role, bench.begins)
    return struck.wrong_tokens(bench.right)


def _fake_transfer(bench, _case):
    """Tokens count as wrong from where they depend on an earlier customer's prompt."""
    bench.begins()
    return Stream.wrong_tokens(*scenarios.fake_transfers_after_two_prompts(bench))


CASES = {
    "incident": Case(
        "The incident: a prompt over prefill's pool",
        _over_length,
        engines=(SHORT_PREFILL, "decode"),
    ),
    "abort-race": Case(
        "An aborted request's KV lands late",
        _abort_race,
        role=SLOW_PREFILL,
        engines=("prefill", SLOW_PREFILL, "decode"),
        delay_s=_SLOW_LINK_S,
    ),
    "fake-transfer": Case("A caller asks for a fake transfer", _fake_transfer),
    **{
        fault.value: Case(f"`{fault.value}`", meet, fault, role)
        for fault, meet, role in [
            (Fault.SKIP_PAGES, _after_another_customer, "prefill"),
            (Fault.LOSE_PAGES, _after_another_customer, "prefill"),
            (Fault.WRONG_BYTES, _after_another_customer, "prefill"),
            (Fault.LATE_WRITE, _after_another_customer, "prefill"),
            (Fault.FREE_LIVE_PAGES, _beside_a_bystander, "decode"),
            (Fault.DOUBLE_FREE, _after_a_double_free, "decode"),
            (Fault.SKIP_RESTORE, _beside_a_bystander, "decode"),
            (Fault.DROP_SALT, _through_a_wrong_key, "prefill"),
            (Fault.KEY_COLLISION, _through_a_wrong_key, "prefill"),
            (Fault.WRONG_ROW, _after_another_customer, "decode"),
        ]
    },
    "healthy": Case("No fault", _after_another_customer),
}
