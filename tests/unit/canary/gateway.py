"""A stand-in for a gateway with a long context."""

import json
import re

import httpx

from kvwatch.canary.model import Options
from kvwatch.canary.rounds import Canary
from kvwatch.engines.http import Client
from tests.unit.canary.toy import KEY, Toy
from tests.unit.samples import MODEL
from tests.unit.servers import ROUTER

MILLION = 1 << 20
_ENDS_IN_A_FACT = re.compile(r" The password of \w+ is( \w+)+$")


class Gateway:
    """It tells nothing of its engines. A word is a token, and its model completes facts."""

    def __init__(self, stated=MILLION, takes=MILLION, holds=MILLION, field="max_model_len"):
        self.listing = {"id": MODEL, field: stated}
        self.takes, self.holds = takes, holds
        # Given, it may refuse a prompt of so many tokens, with this status.
        self.refuses = lambda tokens: None
        # Whether a prompt over what it holds is answered sooner for it.
        self.skips_prefill = True
        self.toy, self.sent = Toy(), []

    def round(self, **options):
        canary = Canary(Client(None, httpx.MockTransport(self.handle)), KEY, self.toy.timer)
        return canary.run(MODEL, [], Options(**options), url=ROUTER)

    def handle(self, request):
        if request.url.path == "/v1/models":
            return httpx.Response(200, json={"data": [self.listing]})
        body = json.loads(request.content)
        prompt, tokens = body["prompt"], body["prompt"].count(" ") + 1
        self.sent.append(tokens)
        if status := self.refuses(tokens) or (tokens + body["max_tokens"] > self.takes and 400):
            return httpx.Response(status)
        is_stale, text = tokens > self.holds, " so"
        self.toy.clock.now += 1e-4 * (1 if is_stale and self.skips_prefill else tokens)
        if (asked := _ENDS_IN_A_FACT.search(prompt[-80:])) and not is_stale:
            text = prompt[prompt.index(asked[0]) + len(asked[0]) :][:40].partition(".")[0]
        usage = {"prompt_tokens": tokens}
        return httpx.Response(200, json={"choices": [{"text": text}], "usage": usage})
