"""The soak's customers: requests of every shape, sent by several threads until they are enough."""

import collections
import concurrent.futures
import contextlib
import json
import random
import threading

import httpx

from kvwatch.lab.cluster import MODEL
from tests.engine import traffic
from tests.soak.moments import Moments

COMPLETED, ABORTED, FAILED = "completed", "aborted", "failed"
_PATIENCE_S = 60
_PREFIXES = [traffic.tokens(length, f"prefix {length}") for length in (7, 16, 33, 48, 64, 100)]
_GRAMMARS = [
    {"regex": "(yes|no), (and|but) [0-9]{3}"},
    {"json_schema": json.dumps({"enum": ["north", "south"]})},
    {"ebnf": 'root ::= "up" | "down " root'},
]


class Customer:
    """Each shape sends one request, and returns the answers that it was given, or None."""

    def __init__(self, lab, seed):
        self.tokens = collections.Counter()
        self._lab = lab
        # Behind a router, 1.0 refuses `n`, and 0.5.19 hangs on it or crashes, hooked or not.
        self._shapes = SHAPES | ({"samples_by_n": 100} if lab.spec.single_node else {})
        self._rng = random.Random(seed)
        self._moments = Moments(self._rng)
        self._client = httpx.Client(trust_env=False, verify=False, timeout=_PATIENCE_S)
        self._second = concurrent.futures.ThreadPoolExecutor(2)

    def close(self):
        self._second.shutdown()
        self._client.close()

    def ask(self):
        """Returns the shape, how it ended, and the answers that were completed."""
        (shape,) = self._rng.choices(list(self._shapes), list(self._shapes.values()))
        try:
            endings = getattr(self, shape)()
        except httpx.HTTPError:
            endings = []
        done = sum(ending in ("length", "stop") for ending in endings)
        if shape == "abort":
            self._moments.learn(completed=bool(done))
        if endings and done == len(endings):
            return shape, COMPLETED, done
        return shape, ABORTED if shape in ("abort", "disconnect") else FAILED, done

    def fresh(self):
        return self._generate(input_ids=self._fresh(1, 150))

    def shared_prefix(self):
        return self._generate(input_ids=self._prompt())

    def streaming(self):
        return self._generate(input_ids=self._prompt(), stream=True, return_logprob=True)

    def long_answer(self):
        """These outgrow what decode has reserved for them, and cause the retractions."""
        request = {"input_ids": self._fresh(40, 120), "sampling": {"ignore_eos": False}}
        return self._generate(self._rng.randint(60, 140), **request)

    def grammar(self):
        sampling = self._rng.choice(_GRAMMARS) | {"ignore_eos": False}
        return self._generate(8, input_ids=self._prompt(), sampling=sampling)

    def chat(self):
        messages = [{"role": "user", "content": f"Name {self._rng.randrange(50)} colours."}]
        body = {"model": MODEL, "messages": messages, "max_tokens": 3}
        answer = self._post("router", "/v1/chat/completions", body)
        return [choice["finish_reason"] for choice in answer.json()["choices"]]

    def samples(self):
        """As a batch, in which each sample has a room of its own."""
        prompts = [self._prompt()] * self._rng.randint(2, 4)
        return self._generate(input_ids=prompts, sampling={"temperature": 1})

    def samples_by_n(self):
        sampling = {"n": self._rng.randint(2, 3), "temperature": 1}
        return self._generate(input_ids=self._prompt(), sampling=sampling)

    def salted(self):
        request = {"input_ids": self._prompt(), "cache_salt": f"tenant {self._rng.randrange(4)}"}
        if self._lab.spec.single_node:
            return self._generate(**request)
        # Paired by hand, as the router drops `cache_salt`.
        request |= self._lab.pairing(self._rng.getrandbits(62))
        first_half = self._second.submit(self._generate, 3, to="prefill", **request)
        try:
            return self._generate(3, to="decode", **request)
        finally:
            concurrent.futures.wait([first_half])

    def disconnect(self):
        request = {"input_ids": self._fresh(30, 150), "stream": self._rng.random() < 0.5}
        return self._generate(12, timeout_s=self._moments.draw(), **request)

    def abort(self):
        """As a gateway does, on both roles and in either order, until the request has ended."""
        rid = f"abort-{self._rng.getrandbits(64):016x}"
        request = self._second.submit(self._generate, 12, input_ids=self._fresh(30, 150), rid=rid)
        pause_s = self._moments.draw()
        while concurrent.futures.wait([request], pause_s).not_done:
            pause_s = 0.3
            for role in self._rng.sample(self._lab.roles, len(self._lab.roles)):
                with contextlib.suppress(httpx.HTTPError):
                    self._post(role, "/abort_request", {"rid": rid})
        return request.result()

    def _fresh(self, least, most):
        return traffic.tokens(self._rng.randint(least, most), self._rng.random())

    def _prompt(self):
        return self._rng.choice(_PREFIXES) + self._fresh(0, 20)

    def _post(self, to, path, body, timeout_s=_PATIENCE_S):
        response = self._client.post(self._lab.url(to) + path, json=body, timeout=timeout_s)
        return response.raise_for_status()

    def _generate(self, tokens=None, *, to="router", timeout_s=_PATIENCE_S, **fields):
        body = traffic.generation(tokens or self._rng.randint(1, 6), **fields)
        response = self._post(to, "/generate", body, timeout_s)
        answers = list(traffic.frames(response))[-1:] if fields.get("stream") else response.json()
        answers = answers if isinstance(answers, list) else [answers]
        metas = [answer.get("meta_info", {}) for answer in answers]
        for meta in metas:
            self._count(meta)
        return [(meta.get("finish_reason") or {}).get("type") for meta in metas]

    def _count(self, meta):
        accepted, cached = meta.get("spec_num_correct_drafts", 0), meta.get("cached_tokens_details")
        rejected = meta.get("spec_num_proposed_drafts", 0) - accepted
        tiers = {tier: (cached or {}).get(tier, 0) for tier in ("host", "storage")}
        self.tokens.update(tiers, accepted=accepted, rejected=rejected)


# How many of a thousand requests have each shape.
SHAPES = {
    "fresh": 175,
    "shared_prefix": 250,
    "streaming": 150,
    "chat": 70,
    "salted": 100,
    "grammar": 50,
    "samples": 50,
    "long_answer": 35,
    "abort": 80,
    "disconnect": 40,
}


class Crowd:
    """A context manager that sends `requests` requests."""

    def __init__(self, lab, requests, seed, clients):
        self.outcomes = collections.Counter()
        self.answers = 0
        # As the engine told its clients: drafts by their fate, and hits by their tier.
        self.tokens = collections.Counter()
        self.sent = 0
        self._requests = requests
        self._is_held = False
        self._changed = threading.Condition()
        self._pool = concurrent.futures.ThreadPoolExecutor(clients)
        self._runs = [
            self._pool.submit(self._run, Customer(lab, f"{seed} {n}")) for n in range(clients)
        ]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self._changed:
            self._requests, self._is_held = 0, False
            self._changed.notify_all()
        self._pool.shutdown()

    def is_done(self):
        for run in self._runs:
            if run.done():
                run.result()
        return all(run.done() for run in self._runs)

    @contextlib.contextmanager
    def held(self):
        """No new request begins meanwhile. Those in flight go on."""
        self._is_held = True
        try:
            yield
        finally:
            with self._changed:
                self._is_held = False
                self._changed.notify_all()

    def _run(self, customer):
        with contextlib.closing(customer):
            while self._may_send():
                shape, outcome, answers = customer.ask()
                with self._changed:
                    self.outcomes[shape, outcome] += 1
                    self.answers += answers
                    self.tokens.update(customer.tokens)
                    customer.tokens.clear()

    def _may_send(self):
        with self._changed:
            self._changed.wait_for(lambda: not self._is_held)
            if self.sent >= self._requests:
                return False
            self.sent += 1
            return True
