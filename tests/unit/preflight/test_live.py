"""`kvwatch check` on engines that answer."""

import json

import httpx
import pytest

from kvwatch.cli import check
from kvwatch.core import records
from kvwatch.core.reports import BATCH_BOUND, DEFERRED_RELEASE, Counters
from kvwatch.engines import discovery
from kvwatch.engines.http import Client
from kvwatch.preflight.proxy_abort import Trial
from tests.unit.preflight.engines import report
from tests.unit.servers import ENGINE_KEY, ENGINES, ROUTER, Deployment


@pytest.fixture
def deployment(monkeypatch):
    deployment = Deployment()
    deployment.limits["prefill"] = 2042
    for info in deployment.info.values():
        info["version"] = "1.0.1"
    monkeypatch.setattr(check, "Client", deployment.client)
    return deployment


def states(*pools, **more):
    return [
        {"memory_usage": {"token_capacity": pool}, "api_key": ENGINE_KEY, **more} for pool in pools
    ]


def hooks_say(*reports):
    return {"internal_states": [{"kvwatch": records.encode(r).decode()} for r in reports]}


def test_engines_are_found_through_the_router_or_by_name(kvwatch, deployment):
    named = ["--prefill", ENGINES["prefill"], "--decode", ENGINES["decode"]]

    through_router, by_name = kvwatch("check", "--router", ROUTER), kvwatch("check", *named)

    assert through_router == by_name
    assert by_name[0] == 0
    assert ENGINE_KEY not in repr(by_name)
    assert kvwatch("check", *named, "--strict")[0] == 1


@pytest.mark.parametrize("down", [ROUTER, *ENGINES.values()])
def test_any_part_that_cannot_be_reached_exits_3(kvwatch, deployment, down):
    deployment.down.add(down)

    code, out, _ = kvwatch(
        "check", "--router", ROUTER, *(f"--engine={e}" for e in ENGINES.values())
    )

    assert code == 3
    assert f"cannot reach {down}" in out


def test_swapped_roles_are_refused(kvwatch, deployment):
    code, _, err = kvwatch("check", "--prefill", ENGINES["decode"])

    assert code == 2
    assert "is a decode node, not a prefill node" in err


@pytest.mark.parametrize(
    "info", [{"page_size": None}, {"internal_states": [7]}, {"max_req_input_len": ENGINE_KEY}]
)
def test_an_odd_description_is_unknown_and_is_not_quoted(kvwatch, deployment, info):
    deployment.info["decode"] |= info

    code, out, _ = kvwatch("check", "--router", ROUTER)

    assert code == 3
    assert ENGINE_KEY not in out


def test_a_short_data_parallel_rank_is_found_behind_a_sound_first_one(kvwatch, deployment):
    deployment.info["prefill"]["internal_states"] = states(2048, 1000)

    code, out, _ = kvwatch("check", "--router", ROUTER)

    assert code == 1
    assert "(DP1)" in out
    assert "but prefill only up to 994" in out


@pytest.mark.parametrize(
    ("version", "exposed", "deferred", "batch"),
    [
        ("1.0.1", {}, None, None),
        ("1.0.1", {"env_vars": {}}, True, 0),
        ("0.5.20", {"env_vars": {}}, False, 0),
        ("0.0.0", {"env_vars": {}}, None, 0),
        ("0.5.20", {"env_vars": {DEFERRED_RELEASE: "TRUE", BATCH_BOUND: "64"}}, True, 64),
        ("1.0.1", {"env_vars": {DEFERRED_RELEASE: "0", BATCH_BOUND: "many"}}, False, None),
    ],
)
def test_variables_are_known_only_where_exposed(deployment, version, exposed, deferred, batch):
    deployment.info["decode"] = {"version": version, "internal_states": states(2048, **exposed)}

    setup = discovery.describe(deployment.client(), ENGINES["decode"]).setup

    assert (setup.deferred_release, setup.batch_pages) == (deferred, batch)


def test_the_hooks_facts_come_through_the_api_and_from_this_hosts_folder(
    kvwatch, deployment, folder
):
    for role in ENGINES:
        deployment.info[role] = hooks_say(report(role))
    assert kvwatch("check", "--router", ROUTER, "--strict")[0] == 0

    for rank in (report("prefill", pool=9000, rank=1), report("decode", pool=5, engine="other:1")):
        folder.report(rank.facts.engine, rank.facts.rank).write_bytes(records.encode(rank))

    def short_pools(*options):
        results = json.loads(kvwatch("check", "--json", *options)[1])["results"]
        return {r["subject"] for r in results if (r["check"], r["status"]) == ("pool", "fail")}

    assert short_pools("--router", ROUTER) == {f"{ENGINES['prefill']} (rank 1)"}
    assert short_pools() == {"prefill:1", "other:1"}


class Proxied(Deployment):
    """A handoff takes `handoff_s`. `aborts` names the kinds of hang-up that become aborts."""

    def __init__(self, clock, hooks, aborts=(), handoff_s=20, noisy=False):
        super().__init__()
        self.clock, self.hooks, self.aborts, self.handoff_s = clock, hooks, aborts, handoff_s
        self.noisy, self.aborted = noisy, 3

    def handle(self, request):
        if request.url.path == "/metrics" and self.hooks is False:
            return httpx.Response(200, text=f"sglang:num_aborted_requests_total {self.aborted}\n")
        if request.url.path == "/v1/completions":
            self.aborted += self.noisy
            if request.extensions["timeout"]["read"] < self.handoff_s:
                kind = "streamed" if json.loads(request.content)["stream"] else "plain"
                self.aborted += kind in self.aborts
                raise httpx.ReadTimeout("hung up")
            self.clock.now += self.handoff_s
            tokens = len(json.loads(request.content)["prompt"].split())
            body = {"choices": [{"text": "an answer"}], "usage": {"prompt_tokens": tokens}}
            return httpx.Response(200, json=body)
        if self.hooks:
            counters = Counters(totals={"mid_transfer_aborts": self.aborted})
            self.info["decode"] = hooks_say(report("decode", counters=counters))
        return super().handle(request)

    def sleep(self, seconds):
        self.clock.now += seconds

    def trial(self):
        client = Client(None, httpx.MockTransport(self.handle))
        engines = discovery.survey(client, ROUTER, []).engines
        return Trial(client, ROUTER, engines, self.clock, self.sleep).run()


@pytest.mark.parametrize("hooks", [True, False])
@pytest.mark.parametrize(
    ("proxy", "status", "said"),
    [
        ({}, "pass", "led to no abort"),
        ({"aborts": ["streamed"]}, "fail", "a streamed request"),
        ({"aborts": ["plain"], "handoff_s": 2}, "fail", "a plain request"),
        ({"handoff_s": 2}, "unknown", "before the engine notices"),
        ({"noisy": True}, "unknown", "other requests are being aborted"),
    ],
)
def test_the_proxy_trial(clock, hooks, proxy, status, said):
    result = Proxied(clock, hooks, **proxy).trial()

    assert result.status.value == status
    assert said in result.detail


def test_the_proxy_trial_cannot_pass_where_no_abort_could_be_seen(clock):
    result = Proxied(clock, hooks=None).trial()

    assert result.status.value == "unknown"
    assert "neither the hooks nor --enable-metrics" in result.detail
