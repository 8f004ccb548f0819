"""Requests of many shapes, all of which fit the smallest pool."""

import concurrent.futures
import contextlib
import json
import random

import httpx

from kvwatch.lab.cluster import MODEL
from kvwatch.lab.process import wait_until
from kvwatch.lab.tiers import Tier

# The host is SGLang's sentinel for "skip the transfer". It is never dialled.
FAKE = {"bootstrap_host": "2.2.2.2", "bootstrap_room": 1}
_STORY = "The lighthouse keeper climbed the stairs and lit the lamp. " * 32


def post(url, path, body, timeout_s=120):
    return httpx.post(url + path, json=body, timeout=timeout_s, trust_env=False)


def generation(max_new_tokens=4, sampling=None, **fields):
    params = {"temperature": 0, "max_new_tokens": max_new_tokens, "ignore_eos": True}
    return {"sampling_params": params | (sampling or {}), **fields}


def generate(url, max_new_tokens=4, timeout_s=120, **fields):
    return post(url, "/generate", generation(max_new_tokens, **fields), timeout_s)


def tokens(count, seed):
    return random.Random(seed).choices(range(1000, 20000), k=count)


def frames(response):
    for line in response.iter_lines():
        if line.startswith("data: {"):
            yield json.loads(line.removeprefix("data: "))


def flush_caches(lab, *, storage=True):
    # A pipeline's decode node never answers this, with or without hooks. The lab's has no cache.
    roles = [role for role in lab.roles if role != "decode" or lab.spec.ranks_of(role).pp == 1]
    # Each rank waits for an idle moment of its own, which a canary's round leaves few of.
    flush = "/flush_cache?timeout=20"
    for url in map(lab.url, roles):
        wait_until(lambda url=url: post(url, flush, {}).is_success, "a flush", 90)
    if storage and {Tier.FILE, Tier.MOONCAKE}.intersection(lab.spec.tiers):
        post(lab.url(lab.roles[0]), "/hicache/storage-backend/clear", {}).raise_for_status()


GREEDY = {
    "short": generation(8, text="The capital of France is"),
    "chunked": generation(8, text=_STORY + "Then he"),
    "prefix hit": generation(8, text=_STORY + "In the morning"),
    "whole prompt cached": generation(8, text=_STORY + "Then he"),
    "streamed": generation(8, text="Count: one, two,", stream=True),
    "log-probabilities": generation(text="Roses are", return_logprob=True, top_logprobs_num=2),
    "one output token": generation(1, text="Once upon a"),
    **{f"{n} tokens": generation(input_ids=tokens(n, seed=n)) for n in (1, 15, 16, 17, 32, 257)},
}


def greedy_output(url, name):
    response = post(url, "/generate", GREEDY[name])
    assert response.status_code == 200, (name, response.text)
    answer = list(frames(response))[-1] if GREEDY[name].get("stream") else response.json()
    assert answer["meta_info"]["finish_reason"]["type"] == "length", (name, answer)
    return answer["text"], answer["meta_info"]["cached_tokens"]


def greedy_outputs(lab):
    """One at a time and from empty caches, as batching changes the last bits of the logits."""
    flush_caches(lab)
    return {name: greedy_output(lab.url(), name) for name in GREEDY}


def concurrent_mix(lab, seed):
    """Chat, batches, health checks and clients that give up. Returns the completed handoffs."""
    url, rng = lab.url(), random.Random(seed)

    def chat(n):
        messages = [{"role": "user", "content": f"Name {n} colours."}]
        body = {"model": MODEL, "messages": messages, "max_tokens": 4}
        post(url, "/v1/chat/completions", body).raise_for_status()
        return 1

    def batch(n):
        generate(url, input_ids=[tokens(9, n), tokens(20, -n)]).raise_for_status()
        return 2

    def give_up(n, patience_s):
        with contextlib.suppress(httpx.TimeoutException):
            generate(url, 12, patience_s, input_ids=tokens(300, seed + n), stream=n % 2 == 0)
        return 0

    def abort(n, pause_s):
        """As a gateway does that turns a disconnect into an abort on both nodes."""
        rid = f"abort-{seed}-{n}"
        with concurrent.futures.ThreadPoolExecutor() as pool:
            body = {"input_ids": tokens(400, seed - n), "rid": rid}
            request = pool.submit(generate, url, 12, **body)
            concurrent.futures.wait([request], pause_s)
            while not request.done():
                for role in lab.roles:
                    post(lab.url(role), "/abort_request", {"rid": rid})
                concurrent.futures.wait([request], 0.2)
        return 0

    def health(role):
        httpx.get(f"{lab.url(role)}/health", timeout=60, trust_env=False).raise_for_status()
        return 0

    work = [(health, role) for role in lab.roles]
    for n in range(4):
        work += [(chat, n), (batch, n), (give_up, n, rng.uniform(0.05, 2))]
        work += [(abort, n, rng.uniform(0.05, 3))]
    rng.shuffle(work)
    with concurrent.futures.ThreadPoolExecutor(5) as pool:
        return sum(pool.map(lambda job: job[0](*job[1:]), work))


def send_halves(lab, room, prefill, decode, timeout_s=60):
    """Pair a request by hand, as a caller who can reach the engines may. Returns decode's reply."""
    pairing = lab.pairing(room)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(generate, lab.url("prefill"), 8, timeout_s, **pairing, **prefill)
        return generate(lab.url("decode"), 8, timeout_s, **pairing, **decode)
