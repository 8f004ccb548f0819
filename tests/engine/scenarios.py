"""Each fault, with the traffic that meets it. The same runs serve with the hooks and without."""

import concurrent.futures
import hashlib
import itertools
from dataclasses import dataclass

import httpx

from kvwatch.lab.faults import VICTIM, Fault
from kvwatch.lab.models import LIVELY, Model
from tests.engine import traffic

_FACTS = "Ada keeps 12 owls. Bo keeps 7 hens. Cy keeps 31 bees. Di keeps 5 cats. Ed keeps 9 dogs. "
PROMPT = _FACTS * 2 + "Ada keeps"
# Its answer is so certain that the company it is batched with cannot change it.
_VOCABULARY = 49_152
_BYSTANDER = "a b c d e f g h i j k l m n o p " * 3 + "a b"
_VICTIM_TOKENS = 44
_BYSTANDER_TOKENS = 24
# How far the company that it is batched with may move a token's log-probability. The shallow model
# computes in float32, where that is 1e-5 and a late write's harm under 0.2. Others may use 16 bits.
_NOISE, _NOISE_IN_16_BITS = dict.fromkeys((Model.SHALLOW, *LIVELY), 1e-3), 0.2
_numbers = itertools.count()


def rid(name):
    """Each is new: two seconds after a stream has ended, the engine aborts whatever has its id."""
    return f"{name}-{next(_numbers):04d}"


def room():
    return 10_000 + next(_numbers)


def name_in(request_id):
    return request_id and request_id.split("-")[0]


@dataclass(frozen=True)
class Stream:
    tokens: list[int]
    ending: dict
    logprobs: list
    noise: float
    # By where they were found.
    cached: dict

    @classmethod
    def of(cls, deployment, last_frame):
        meta = last_frame["meta_info"]
        logprobs = meta.get("output_token_logprobs") or []
        noise = _NOISE.get(deployment.lab.spec.model, _NOISE_IN_16_BITS)
        cached = meta.get("cached_tokens_details") or {}
        return cls(last_frame["output_ids"], meta["finish_reason"], logprobs, noise, cached)

    def wrong_tokens(self, right):
        """From the first that differs, by far more than batching could explain, to the last."""
        pairs = enumerate(zip(self.logprobs, right.logprobs, strict=False))
        differing = (n for n, (a, b) in pairs if a[1] != b[1] or abs(a[0] - b[0]) > self.noise)
        return len(self.tokens) - next(differing, len(self.tokens))

    def differs_from(self, other):
        return self.wrong_tokens(other) > 0

    @property
    def failed(self):
        return (self.ending["type"], self.ending.get("status_code")) == ("abort", 500)


def stream(deployment, max_tokens, started=lambda: None, **fields):
    request = traffic.generation(max_tokens, stream=True, return_logprob=True, **fields)
    options = {"json": request, "timeout": 120, "trust_env": False}
    with httpx.stream("POST", f"{deployment.router}/generate", **options) as response:
        frames = traffic.frames(response)
        first = next(frames)
        started()
        return Stream.of(deployment, [first, *frames][-1])


def _pace(deployment):
    """A faster model needs more tokens to be still decoding half a second later."""
    return 1 if deployment.lab.spec.model is Model.SMOL else 2


def victim(deployment, name=VICTIM, tokens=None, started=lambda: None):
    tokens = tokens or _VICTIM_TOKENS * _pace(deployment)
    return stream(deployment, tokens, started, text=PROMPT, rid=rid(name))


def bystander(deployment, started=lambda: None):
    return stream(deployment, _BYSTANDER_TOKENS * _pace(deployment), started, text=_BYSTANDER)


def unharmed(deployment):
    """What the victim and the bystander get when nothing is wrong."""
    if not hasattr(deployment, "unharmed"):
        deployment.unharmed = beside_a_bystander(deployment, None)
    return deployment.unharmed


def beside_a_bystander(deployment, fault, role=None, rank=None, name=VICTIM):
    """The fault begins once the bystander is decoding. Returns both streams."""
    traffic.flush_caches(deployment.lab)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        victims = []

        def strike():
            deployment.lab.inject(fault, role, rank)
            victims.append(pool.submit(victim, deployment, name))

        spared = bystander(deployment, strike)
        struck = victims[0].result()
    deployment.lab.inject(None)
    return struck, spared


def before_a_newcomer(deployment, fault):
    """The victim is struck, and other requests come while it still decodes."""
    traffic.flush_caches(deployment.lab)
    deployment.lab.inject(fault, deployment.reader)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:

        def others():
            for _ in range(3):
                pool.submit(stream, deployment, 4, text=_BYSTANDER)

        struck = victim(deployment, tokens=300, started=others)
    deployment.lab.inject(None)
    return struck


def with_a_bad_transfer(deployment, fault):
    """From prefill's last rank alone."""
    traffic.flush_caches(deployment.lab)
    deployment.lab.inject(fault, "prefill", deployment.lab.spec.ranks.count - 1)
    struck = victim(deployment)
    deployment.lab.inject(None)
    return struck


def after_a_double_free(deployment):
    """The request that is given the free list next."""
    traffic.flush_caches(deployment.lab)
    deployment.lab.inject(Fault.DOUBLE_FREE, deployment.reader)
    traffic.generate(deployment.router, 2, text="Hello", rid=rid(VICTIM)).raise_for_status()
    deployment.lab.inject(None)
    return victim(deployment, "next")


def through_a_wrong_key(deployment, fault, before_bob=lambda: None):
    """Alice's prompt is cached, and Bob's is taken for it. Returns Bob's two answers."""
    alice = {"input_ids": traffic.tokens(80, "alice"), "cache_salt": "alice", "rid": "alice"}
    bob = alice | {"cache_salt": "bob", "rid": "bob"}
    if fault is Fault.KEY_COLLISION:
        bob = alice | {"input_ids": [token + 256 for token in alice["input_ids"]], "rid": "bob"}

    def ask(fields):
        lab, fields = deployment.lab, fields | {"rid": rid(fields["rid"]), "stream": True}
        fields["return_logprob"] = True
        if lab.spec.single_node:
            answer = traffic.generate(lab.url(), 8, **fields)
        else:  # the router drops `cache_salt`
            answer = traffic.send_halves(lab, room(), fields, fields)
        return list(traffic.frames(answer))[-1]

    traffic.flush_caches(deployment.lab)
    right = ask(bob)
    traffic.flush_caches(deployment.lab)
    deployment.lab.inject(fault, deployment.lab.roles[0])
    ask(alice)
    before_bob()
    wrong = ask(bob)
    # 1.0 answers before it caches. A key that changed between the two would crash it.
    traffic.flush_caches(deployment.lab)
    deployment.lab.inject(None)
    return right, wrong


def after_its_prefix(deployment, fault):
    """A prompt that goes on where an earlier one ended, with another customer's in between."""
    prefix = traffic.tokens(100, "prefix")
    traffic.flush_caches(deployment.lab)
    for prompt in (prefix, traffic.tokens(50, "between")):
        stream(deployment, 1, input_ids=prompt)
    deployment.lab.inject(fault, deployment.lab.roles[0])
    answer = stream(deployment, 8, input_ids=[*prefix, 7], rid=rid(VICTIM))
    deployment.lab.inject(None)
    return answer


def _ids_with_one_fake_token():
    """1.0 makes up the first token from the id, and an id that is used again gets an alias."""
    seen, stem = {}, rid("fake")
    for name in (f"{stem}-{number}" for number in range(_VOCABULARY + 1)):
        digest = hashlib.blake2b(name.encode(), digest_size=8, person=b"fake-pd").digest()
        if (other := seen.setdefault(int.from_bytes(digest, "little") % _VOCABULARY, name)) != name:
            break
    return other, name


def fake_transfers_after_two_prompts(deployment):
    """The same caller's request that skips the transfer, on the pages that each prompt has left."""

    ids = iter(_ids_with_one_fake_token())

    def after(earlier):
        traffic.flush_caches(deployment.lab)
        traffic.generate(deployment.router, text=earlier * 20).raise_for_status()
        traffic.flush_caches(deployment.lab)  # the same pages are handed out next
        request = {"input_ids": traffic.tokens(100, 0), "return_logprob": True, **traffic.FAKE}
        request["rid"] = next(ids)
        answer = traffic.generate(deployment.lab.url("decode"), 6, **request)
        return Stream.of(deployment, answer.json())

    return after("The code is walnut harbor. "), after("It rains in the hills today. ")
