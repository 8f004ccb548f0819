"""A stand-in for how a deployment's router and engines describe themselves."""

import httpx

from kvwatch.engines.http import Client
from tests.unit.samples import MODEL

ROUTER = "http://127.0.0.1:1"
ENGINES = {"prefill": "http://127.0.0.1:2", "decode": "http://127.0.0.1:3"}
ENGINE_KEY = "sk-the-engines-own-key"


class Deployment:
    def __init__(self):
        self.limits = {"prefill": 762, "decode": 2042}
        self.down = set()
        # Role -> what replaces or adds to its `/server_info`.
        self.info = {role: {} for role in ENGINES}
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
