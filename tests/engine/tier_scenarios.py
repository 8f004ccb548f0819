"""A prompt that comes back from the host or from storage, after other customers' have passed."""

from kvwatch.lab.faults import VICTIM, Fault
from tests.engine import scenarios, traffic

PROMPT = traffic.tokens(310, "tiers")
_ANSWER_TOKENS = 6


def ask(deployment, name=VICTIM, prompt=PROMPT, tokens=_ANSWER_TOKENS):
    return scenarios.stream(deployment, tokens, input_ids=prompt, rid=scenarios.rid(name))


def push_out(deployment):
    """Leaves every page of the device to other prompts."""
    for number in range(2):
        ask(deployment, "other", traffic.tokens(380, f"other {number}"), 1)


def right_answer(deployment):
    traffic.flush_caches(deployment.lab)
    return ask(deployment, "first")


def from_the_host(deployment, fault=None, role=None):
    lab = deployment.lab
    traffic.flush_caches(lab)
    lab.inject(fault if fault is Fault.FREED_IN_COPY else None, role)
    ask(deployment, "first")
    push_out(deployment)
    lab.inject(fault, role)
    answer = ask(deployment)
    lab.inject(None)
    return answer


def from_storage(deployment, fault=None, role=None):
    lab = deployment.lab
    traffic.flush_caches(lab)
    ask(deployment, "first")
    push_out(deployment)
    traffic.flush_caches(lab, storage=False)
    lab.inject(fault, role)
    answer = ask(deployment)
    lab.inject(None)
    return answer


def received_on_the_host(deployment, fault):
    traffic.flush_caches(deployment.lab)
    push_out(deployment)
    traffic.flush_caches(deployment.lab)  # their pages are handed out next
    deployment.lab.inject(fault, "decode")
    answer = ask(deployment)
    deployment.lab.inject(None)
    return answer


def after_an_offload(deployment, fault):
    """A conversation's next turn, whose prompt ends with what decode has generated and stored."""
    lab = deployment.lab
    traffic.flush_caches(lab)
    lab.inject(fault, "decode")
    history = PROMPT + ask(deployment, "first", tokens=60).tokens
    traffic.flush_caches(lab, storage=False)
    lab.inject(None)
    return ask(deployment, prompt=history)
