"""A stand-in for a deployment's HTTP API, in which one word is one token."""

import json

import httpx

from kvwatch.survey.client import Client
from tests.unit.samples import MODEL

ROUTER = "http://127.0.0.1:1"
ENGINES = {"prefill": "http://127.0.0.1:2", "decode": "http://127.0.0.1:3"}
ENGINE_KEY = "sk-the-engines-own-key"


class Deployment:
    """`too_long` is what it does with a prompt that prefill cannot hold."""

    def __init__(self, too_long="refuse"):
        self.too_long = too_long
        self.limits = {"prefill": 762, "decode": 2042}
        # Given, "nonsense" turns into "leak" at this over-long prompt.
        self.leak_after = None
        self._over_long = 0
        self.down = set()
        # Role -> what replaces or adds to its `/server_info`.
        self.info = {role: {} for role in ENGINES}
        # Given, it answers every completion.
        self.completion = None
        self.prompts = []
        self.keys = set()

    def client(self, api_key=None):
        return Client(api_key, httpx.MockTransport(self.handle))

    def handle(self, request):
        self.keys.add(request.headers.get("authorization"))
        base = f"http://{request.url.netloc.decode()}"
        if base in self.down:
            raise httpx.ConnectError("refused")
        if (base, request.url.path) == (ROUTER, "/workers"):
            return httpx.Response(200, json={"workers": [{"url": u} for u in ENGINES.values()]})
        if (base, request.url.path) == (ROUTER, "/v1/completions"):
            return self.completion or self._complete(json.loads(request.content)["prompt"])
        role = next((role for role, url in ENGINES.items() if url == base), None)
        if role and request.url.path == "/server_info":
            return httpx.Response(200, json=self._info(role))
        return httpx.Response(404)

    def _info(self, role):
        return {
            "api_key": ENGINE_KEY,
            "disaggregation_mode": role,
            "served_model_name": MODEL,
            "version": "0.5.19",
            "max_total_num_tokens": self.limits[role] + 6,
            "max_req_input_len": self.limits[role],
            "page_size": 1,
            "context_length": 2048,
            **self.info[role],
        }

    def _complete(self, prompt):
        tokens, text = len(prompt.split()), "nothing to see"
        if tokens >= self.limits["decode"]:
            return httpx.Response(400)
        if tokens >= self.limits["prefill"]:
            if self.too_long == "hang":
                raise httpx.ReadTimeout("no answer")
            if self.too_long == "refuse":
                return httpx.Response(400)
            self._over_long += 1
            if self.too_long == "leak" or self._over_long == self.leak_after:
                text = self.prompts[-1][-100:]
        self.prompts.append(prompt)
        body = {"choices": [{"text": text}], "usage": {"prompt_tokens": tokens}}
        return httpx.Response(200, json=body)
