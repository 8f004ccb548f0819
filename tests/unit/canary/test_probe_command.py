import functools
import json

import httpx
import pytest

from kvwatch.canary.rounds import Canary
from kvwatch.cli import probe
from tests.unit.canary.toy import Toy, stream
from tests.unit.samples import MODEL
from tests.unit.servers import ROUTER

LEAKED = "a customer's words"


@pytest.fixture
def run(kvwatch, monkeypatch):
    def run(toy, *options):
        monkeypatch.setattr(probe, "Client", toy.client)
        monkeypatch.setattr(probe, "Canary", functools.partial(Canary, timer=toy.timer))
        return kvwatch("probe", ROUTER, "--short", *options)

    return run


def test_progress_comes_first_and_then_a_table(run):
    status, out, err = run(Toy())

    assert status == 0
    assert "recall at" in err
    assert ["Signal", "Length", "Verdict", "Tokens", "spent", "Outcome"] in map(
        str.split, out.splitlines()
    )
    assert "clean: by acceptance, recall, timing, isolation" in out


@pytest.mark.parametrize(
    ("toy", "options", "status", "verdict"),
    [
        (Toy("leak"), [], 1, "leak"),
        (Toy("leak", mute=True), ["--no-direct", "--signal=acceptance"], 1, "anomaly"),
        (Toy(), ["--decode", "http://127.0.0.1:9"], 3, "inconclusive"),
    ],
)
def test_the_exit_status_follows_the_verdict(run, toy, options, status, verdict):
    code, out, _ = run(toy, "--json", *options)

    assert (code, json.loads(out)["verdict"]) == (status, verdict)


class Cut(httpx.AsyncByteStream):
    async def __aiter__(self):
        yield b"data: "
        raise httpx.RemoteProtocolError("gone")


_WORDS = {"choices": [{"text": LEAKED}]}


@pytest.mark.parametrize("after", [0, 12], ids=["at once", "in mid-round"])
@pytest.mark.parametrize(
    ("response", "status", "cause"),
    [
        (lambda: httpx.Response(401, text=LEAKED), 2, "KVWATCH_API_KEY"),
        (lambda: httpx.Response(429, text=LEAKED), 3, "limiting requests"),
        (lambda: httpx.Response(503, text=LEAKED), 3, "HTTP 503"),
        (lambda: httpx.Response(200, text=f"<html>{LEAKED}"), 3, "not answer with JSON"),
        (lambda: httpx.Response(200, json=[LEAKED]), 3, "not answer with a completion"),
        (lambda: httpx.Response(200, json=_WORDS), 3, "how many prompt tokens"),
        (lambda: httpx.Response(200, content=b" " * (9 << 20)), 3, "8 MiB"),
        (lambda: httpx.Response(200, stream=Cut()), 3, "cut off"),
        (lambda: stream(_WORDS), 3, "cut off"),
        (lambda: stream(_WORDS, {"error": LEAKED}), 3, "ended in an error"),
    ],
)
def test_a_bad_answer_is_named_never_quoted_and_never_clean(run, response, status, cause, after):
    toy = Toy(intercept=lambda *_: response() if len(toy.requests) > after else None)

    code, out, err = run(toy, "--no-direct")

    assert code == status
    assert cause in " ".join((out + err).split())
    assert "customer's" not in out + err


def test_a_wrong_model_is_named_whether_or_not_the_endpoint_lists_its_own(run, monkeypatch):
    status, _, err = run(Toy(), "--model=other")
    assert status == 2
    assert f"--model must be one of: {MODEL}" in err

    silent = Toy()
    monkeypatch.setattr(silent, "handle", lambda request: httpx.Response(404))
    status, _, err = run(silent, "--model=other")
    assert status == 2
    assert "check the address and the model's name" in err


def test_each_request_of_a_round_carries_its_own_span(run, record_spans):
    class Noting(Toy):
        def handle(self, request):
            if request.url.path == "/generate":
                sent.append(request.headers["traceparent"].split("-")[1:3])
            return super().handle(request)

    sent, finish = [], record_spans()

    run(Noting())

    *_, whole = spans = finish()
    asked = {f"{span.context.span_id:016x}" for span in spans if span.name == "canary.request"}
    assert (whole.name, whole.attributes["kvwatch.model"]) == ("canary.round", MODEL)
    assert {trace for trace, _ in sent} == {f"{whole.context.trace_id:032x}"}
    assert {span for _, span in sent} == asked
