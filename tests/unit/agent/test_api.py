import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvwatch.core.findings import Kind
from kvwatch.core.reports import Check, Handoff, Total
from tests.unit.agent.node import latched, rank
from tests.unit.samples import MODEL, finding

DISABLE, ENABLE = f"/v1/models/{MODEL}/disable", f"/v1/models/{MODEL}/enable"
HOSTILE = '<script>alert("x")</script>\\'


def samples(api, name, label=None):
    families = text_string_to_metric_families(api.get("/metrics").text)
    found = [s for family in families for s in family.samples if s.name == f"kvwatch_{name}"]
    return [(s.labels[label], s.value) if label else s.value for s in found]


def test_readyz_follows_the_latch_of_its_model_and_healthz_does_not(api, bearer):
    def statuses():
        paths = (f"/readyz/{MODEL}", "/readyz/acme%2Fmodel%40v1", "/readyz/other", "/healthz")
        return [api.get(path).status_code for path in paths]

    assert api.post(DISABLE, json={"reason": "leak"}, headers=bearer()).json()["changed"]
    assert statuses() == [503, 503, 200, 200]
    assert api.head(f"/readyz/{MODEL}").status_code == 503
    assert samples(api, "model_disabled", "model") == [(MODEL, 1)]

    api.post(ENABLE, json={"reason": "mended", "by": "me", "force": True}, headers=bearer())
    assert statuses() == [200] * 4
    assert samples(api, "model_disabled", "model") == [(MODEL, 0)]
    status = api.get("/v1/status").json()
    assert [(m["name"], m["state"]) for m in status["models"]] == [(MODEL, "serving")]
    assert [(e["action"], e["actor"], e["reason"], e["forced"]) for e in status["events"]] == [
        ("enable", "admin (me)", "mended", True),
        ("disable", "admin", "leak", False),
    ]


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        (DISABLE, b"{}", 422, "reason: Field required"),
        (DISABLE, b'{"reason": "  "}', 422, "reason"),
        (DISABLE, b'{"reason": "r", "colour": 1}', 422, "colour"),
        (DISABLE, b'{"reason": "\\ud800"}', 422, "reason"),
        (DISABLE, b"{", 422, "JSON"),
        (DISABLE, b" " * (2**20 + 1), 413, "1 MiB"),
        ("/v1/models/a%1Bb/disable", b'{"reason": "r"}', 422, "printable"),
        (ENABLE, b'{"reason": "r"}', 404, "knows no model"),
        ("/v1/mode", b'{"mode": "off"}', 422, "'observe', 'block' or 'enforce'"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_request_names_its_cause_and_changes_nothing(
    api, bearer, folder, path, body, status, cause
):
    response = api.post(path, content=body, headers=bearer() | {"Content-Type": "application/json"})

    assert response.status_code == status
    assert cause in response.json()["detail"]
    assert latched(folder) == set()


def test_findings_come_in_pages_that_new_ones_do_not_shift(api, agent):
    for number in range(5):
        agent.intake.report(finding(Kind.BLIND, id=str(number)))
    first = api.get("/v1/findings", params={"limit": 3}).json()
    agent.intake.report(finding(id="new"))

    second = api.get("/v1/findings", params={"limit": 3, "before": first["next"]}).json()

    assert [f["id"] for f in first["findings"] + second["findings"]] == list("43210")
    assert second["next"] is None
    assert len(api.get("/v1/findings?kind=unwritten_pages").json()["findings"]) == 1
    assert api.get("/v1/findings?model=other").json()["findings"] == []


def test_requests_are_counted_once_and_checksums_on_every_rank(api, agent, folder):
    for number in range(2):
        reporter = rank(folder, rank=number, leader=number == 0)
        reporter.add(Total.RESERVED_TOKENS, 1500)
        reporter.add(Total.WRITTEN_TOKENS, 1)
        reporter.add(Total.UNWRITTEN_PAGES, 374)
        reporter.count_handoff(Handoff.VERIFIED, {Check.CHECKSUM: "verified"})
        reporter.count_handoff(Handoff.LENGTH_ONLY, {Check.CHECKSUM: "layout_differs"})
        reporter.flush()

    agent.monitor.step()

    assert samples(api, "kv_pool_tokens") == [2560] * 2
    assert samples(api, "context_length_tokens") == [2048] * 2
    assert samples(api, "transfer_reserved_tokens_total") == [1500]
    assert samples(api, "transfer_written_tokens_total") == [1]
    assert samples(api, "unwritten_pages_total") == [374]
    results = [("match", 1), ("mismatch", 0), ("skipped", 1)]
    assert samples(api, "checksums_total", "result") == results * 2
    assert samples(api, "checks_skipped_total", "reason") == [("layout_differs", 1)]


def test_every_kind_is_exported_from_zero_and_counts_survive_a_restart(api, agent, start):
    agent.intake.report(finding())

    counts = dict(samples(api, "findings_total", "kind"))

    assert counts == {kind.value: kind is Kind.UNWRITTEN_PAGES for kind in Kind}
    assert start().intake.counts == {"unwritten_pages": 1}


def test_names_and_reasons_stay_text_in_the_page_and_the_metrics(api, agent):
    agent.switch.disable(HOSTILE, HOSTILE, HOSTILE)

    page = api.get("/").text

    assert "<script>" not in page
    assert "&lt;script&gt;" in page
    assert samples(api, "model_disabled", "model") == [(HOSTILE, 1)]


def test_an_agent_that_sees_no_engine_says_so(api):
    assert "No engine is watched" in api.get("/").text


@pytest.mark.filterwarnings("error")
def test_the_api_describes_itself(api):
    assert "/readyz/{model}" in api.get("/openapi.json").json()["paths"]
