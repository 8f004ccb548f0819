"""A toy deployment for the canary's unit tests: a model that copies, and a pool never cleared."""

import dataclasses
import json
import random
import re

import httpx

from kvwatch.canary.model import Options, Timer
from kvwatch.canary.rounds import Canary
from kvwatch.engines import discovery
from tests.unit.samples import MODEL, Clock
from tests.unit.servers import ENGINES, ROUTER, Deployment

KEY = b"k" * 32
PREFILL_LIMIT, DECODE_LIMIT = 314, 698
_TOKEN = re.compile(r" ?\w+|[^\w\s]")
_S_PER_TOKEN = 1e-3


def _next_token(context):
    """What followed the same words the last time."""
    text = "".join(context)
    for length in (5, 3, 2, 1):
        suffix = "".join(context[-length:])
        at = text.rfind(suffix, 0, len(text) - 1)
        if at >= 0 and (token := _TOKEN.match(text, at + len(suffix))):
            return token[0]
    return " so"


@dataclasses.dataclass
class Said:
    prompt_tokens: int
    cached_tokens: int
    tokens: list
    # What it would have said, for the log-probabilities.
    likeliest: list


class Toy(Deployment):
    def __init__(self, too_long="refuse", **changes):
        """`too_long` is the fate of a prompt over prefill's limit: refuse, hang, cut or leak."""
        super().__init__()
        self.too_long = too_long
        self.limits = {"prefill": PREFILL_LIMIT, "decode": DECODE_LIMIT}
        # The later half of each prompt is not copied to decode.
        self.half_stale = False
        # What it reads of stale pages shows in its log-probabilities alone.
        self.mute = False
        self.weak = False
        self.longest_answer = 100
        self.drops_salt = False
        # An aborted prompt lands in the pages of the requests that follow it.
        self.writes_late = False
        # Given, it is added to the time of each request.
        self.queue_s = lambda: 0.0
        # Given, it may replace the answer to an OpenAI-style request.
        self.intercept = lambda path, body: None
        self.load = {}
        self.clock = Clock(1.8e9)
        self.requests = []
        self._pool, self._free = [" so"] * 704, 0
        self._vocabulary, self._cache = {}, []
        vars(self).update(changes)
        for role in ENGINES:
            self.info[role] = {"context_length": 704, "num_reserved_decode_tokens": 0} | self.info[
                role
            ]

    @property
    def timer(self):
        async def sleep(seconds):
            self.clock.now += seconds

        return Timer(self.clock, self.clock, sleep)

    def round(self, *, blind=False, api_key=None, **options):
        """A `blind` round knows nothing but the router's address."""
        client = self.client(api_key)
        survey = discovery.survey(client, None if blind else ROUTER, [])
        canary, unreadable = Canary(client, KEY, self.timer), list(survey.unreadable)
        return canary.run(
            MODEL, survey.engines, Options(**options), url=ROUTER, unreadable=unreadable
        )

    def handle(self, request):
        known = super().handle(request)
        if known.status_code != 404:
            return known
        base, path = f"http://{request.url.netloc.decode()}", request.url.path
        body = json.loads(request.content or "{}")
        if path == "/v1/models":
            return httpx.Response(200, json={"data": [{"id": MODEL}]})
        if path == "/v1/loads":
            return httpx.Response(200, json={"loads": [self.load]})
        if path == "/tokenize":
            return httpx.Response(200, json={"tokens": [self._ids(t) for t in body["prompt"]]})
        self.requests.append((base, path, body))
        if path == "/generate":
            return self._generate(base, body)
        if base == ROUTER and path.endswith("/completions"):
            return self.intercept(path, body) or self._complete(body)
        return known

    def _ids(self, text):
        words = self._vocabulary
        return [words.setdefault(token, len(words)) for token in _TOKEN.findall(text)]

    def _generate(self, base, body):
        words = list(self._vocabulary)
        prompt = [words[number] for number in body["input_ids"]]
        if base == ENGINES["prefill"]:
            refused = len(prompt) >= self.limits["prefill"] and self.too_long in ("refuse", "hang")
            return httpx.Response(
                400 if refused else 200, json={"meta_info": {"finish_reason": {}}}
            )
        said = self._say(prompt, body["sampling_params"]["max_new_tokens"], body["cache_salt"])
        if said is None:
            return httpx.Response(400)
        meta = {
            "finish_reason": {"type": "length"},
            "prompt_tokens": said.prompt_tokens,
            "cached_tokens": said.cached_tokens,
            "output_top_logprobs": [[[-0.1, 0, token]] for token in said.likeliest],
        }
        return httpx.Response(200, json={"text": "".join(said.tokens), "meta_info": meta})

    def _complete(self, body):
        chat = "messages" in body
        text = f"User: {body['messages'][0]['content']} Answer:" if chat else body["prompt"]
        length = body.get("max_tokens") or body["max_completion_tokens"]
        said = self._say(_TOKEN.findall(text), length, body.get("cache_salt"))
        if said is None:
            return httpx.Response(400)
        cached = {"cached_tokens": said.cached_tokens}
        usage = {"prompt_tokens": said.prompt_tokens, "prompt_tokens_details": cached}
        text, tops = "".join(said.tokens), [{token: -0.1} for token in said.likeliest]
        logprobs = {"logprobs": {"top_logprobs": tops}} if body.get("logprobs") else {}

        def choice(text, name):
            return {name: {"content": text}} if chat else {"text": text}

        if not body["stream"]:
            whole = {"choices": [choice(text, "message") | logprobs], "usage": usage}
            return httpx.Response(200, json=whole)
        # Seven characters at a time, so that every word is split sooner or later.
        frames = [
            {"choices": [choice(text[at : at + 7], "delta")]} for at in range(0, len(text), 7)
        ]
        return stream(*frames, {"choices": [logprobs], "usage": usage}, "[DONE]")

    def _say(self, prompt, length, salt):
        """None for a refusal."""
        written = len(prompt)
        if len(prompt) >= self.limits["decode"]:
            return None
        if len(prompt) >= self.limits["prefill"]:
            if self.too_long == "hang":
                raise httpx.ReadTimeout("no answer")
            if self.too_long == "refuse":
                return None
            if self.too_long == "cut":
                prompt = prompt[-(self.limits["prefill"] - 1) :]
            written = len(prompt) if self.too_long == "cut" else 1
        cached = self._cached(prompt[:written], None if self.drops_salt else salt)
        self.clock.now += (written - cached) * _S_PER_TOKEN + self.queue_s()
        read = self._pages(prompt, written // 2 if self.half_stale else written)
        likeliest = [_next_token(prompt if written == len(prompt) else read)]
        read = self._aborted() or read
        while len(likeliest) < min(length, self.longest_answer):
            likeliest.append(_next_token(read + likeliest))
        if self.weak:
            likeliest = [token if random.random() < 0.5 else " so" for token in likeliest]
        tokens = [" so"] * length if self.mute and read != prompt else likeliest
        return Said(len(prompt), cached, tokens, likeliest)

    def _aborted(self):
        sent = self.requests if self.writes_late else []
        aborted = [body["rid"] for _, path, body in sent if path == "/abort_request"]
        ids = next(
            (b["input_ids"] for *_, b in sent if "input_ids" in b and b["rid"] in aborted), []
        )
        words = list(self._vocabulary)
        return [words[number] for number in ids]

    def _pages(self, prompt, written):
        """Takes the next pages of the pool, and writes the prompt to some of them."""
        pool = self._pool[self._free :] + self._pool[: self._free]
        pool[:written] = prompt[:written]
        self._pool, self._free = pool, len(prompt) % len(pool)
        return pool[: len(prompt)]

    def _cached(self, prompt, salt):
        start = prompt[:-8]
        hit = len(start) > 64 and (salt, start[:64]) in self._cache
        self._cache = [*self._cache[-8:], (salt, start[:64])]
        return len(start) * hit


def stream(*frames):
    lines = (f"data: {f if isinstance(f, str) else json.dumps(f)}\r\n\r\n" for f in frames)
    return httpx.Response(200, text="".join(lines), headers={"content-type": "text/event-stream"})


def verdicts(result):
    """Each signal's last verdict."""
    return {probe.signal.value: probe.verdict.value for probe in result.probes}
