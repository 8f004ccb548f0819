"""Leaks in which every page has its right owner. Each gives the harmed customer's answer.

Each takes a fault, or None for the right answer. Two need nothing injected, and take True.
"""

import concurrent.futures
import random
import time

import httpx

from kvwatch.lab.cluster import MODEL
from kvwatch.lab.faults import VICTIM
from kvwatch.lab.process import wait_until
from tests.engine import scenarios, traffic

_PLACEHOLDER, _HIDDEN_SIZE = 5, 576


def in_a_step(deployment, fault):
    return scenarios.beside_a_bystander(deployment, fault, deployment.reader)[0]


def in_its_prompt(deployment, fault, role=None):
    """Its prompt then stays cached."""
    traffic.flush_caches(deployment.lab)
    deployment.lab.inject(fault, role or deployment.lab.roles[0])
    struck = scenarios.victim(deployment, tokens=24)
    deployment.lab.inject(None)
    return struck


def as_decode_takes_it(deployment, fault):
    return in_its_prompt(deployment, fault, "decode")


def after_a_cached_prompt(deployment, fault):
    traffic.flush_caches(deployment.lab)
    scenarios.stream(deployment, 1, input_ids=traffic.tokens(160, "earlier"))
    deployment.lab.inject(fault, "prefill")
    struck = scenarios.victim(deployment, tokens=24)
    deployment.lab.inject(None)
    return struck


def before_another_prompt(deployment, fault):
    """Prefill computes another customer's while the victim's waits to be sent."""
    prefill = deployment.lab.processes["prefill"]
    traffic.flush_caches(deployment.lab)
    releases = prefill.output().count("released while")
    deployment.lab.inject(fault, "prefill")
    with concurrent.futures.ThreadPoolExecutor() as pool:
        struck = pool.submit(scenarios.victim, deployment, tokens=24)
        if fault:
            wait_until(lambda: prefill.output().count("released while") > releases, "it", 30)
            deployment.lab.inject(None)
            scenarios.stream(deployment, 1, input_ids=traffic.tokens(160, "next"))
        return struck.result()


def with_one_token_overwritten(deployment, fault, place=20):
    name = f"{VICTIM}-at{place}"
    return scenarios.beside_a_bystander(deployment, fault, deployment.reader, name=name)[0]


def after_embedding_overrides(deployment, strikes):
    """Another customer has scored a text that it gave as embeddings, over placeholders."""
    traffic.flush_caches(deployment.lab)
    prompt, rng = [_PLACEHOLDER] * 48, random.Random(0)
    if strikes:
        secret = [[rng.gauss(0, 0.1) for _ in range(_HIDDEN_SIZE)] for _ in prompt]
        body = {"model": MODEL, "query": prompt, "items": [[7]], "label_token_ids": [8]}
        body |= {"embed_override_token_id": _PLACEHOLDER, "query_embed_overrides": secret}
        traffic.post(deployment.router, "/v1/score", body).raise_for_status()
    return scenarios.stream(deployment, 24, input_ids=[*prompt, 9])


def with_a_used_id(deployment, strikes):
    """Another customer's stream had it, and has hung up."""
    rid, url = scenarios.rid("shared"), f"{deployment.router}/generate"
    traffic.flush_caches(deployment.lab)
    if strikes:
        first = traffic.generation(1900, text="My secret is", rid=rid, stream=True)
        first["return_logprob"] = True
        with httpx.stream("POST", url, json=first, timeout=60, trust_env=False) as response:
            next(traffic.frames(response))
        time.sleep(2.3)  # until then the engine would abort whatever has that id
    answer = scenarios.stream(deployment, 24, text=scenarios.PROMPT, rid=rid)
    traffic.post(deployment.router, "/abort_request", {"abort_all": True})
    return answer


def after_new_weights(deployment):
    """The same weights are loaded again, with no flush. Gives the tokens that are still hit."""
    url, prompt = deployment.router, traffic.tokens(64, "weights")
    path = httpx.get(f"{url}/get_model_info", trust_env=False).json()["model_path"]
    scenarios.stream(deployment, 1, input_ids=prompt)
    update = {"model_path": path, "flush_cache": False}
    traffic.post(url, "/update_weights_from_disk", update).raise_for_status()
    answers = (traffic.generate(url, 1, input_ids=prompt).json() for _ in range(2))
    return [answer["meta_info"]["cached_tokens"] for answer in answers]


def in_the_abort_race(deployment, strikes, prefill="prefill2", begins=lambda: None, **victim):
    """A slow link holds an aborted request's KV, and the victim gets its pages."""
    lab, rid = deployment.lab, scenarios.rid("aborted")
    slow, decode = lab.processes[prefill], lab.url("decode")
    request = {"input_ids": traffic.tokens(150, rid), "rid": rid, "stream": True}
    request |= lab.pairing(scenarios.room(), prefill)
    traffic.flush_caches(lab)
    lab.inject(None, prefill, delay_s=2)
    batches = slow.output().count("Prefill batch")
    with concurrent.futures.ThreadPoolExecutor() as pool:
        if strikes:
            for url in (lab.url(prefill), decode):
                pool.submit(traffic.generate, url, **request)
            wait_until(lambda: slow.output().count("Prefill batch") > batches, "the prefill", 30)
            time.sleep(0.2)
            traffic.post(decode, "/abort_request", {"rid": rid})
            traffic.flush_caches(lab)  # its pages are handed out next, as on a busy node
        begins()
        return scenarios.victim(deployment, **victim)
