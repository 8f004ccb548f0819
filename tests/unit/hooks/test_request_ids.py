"""Output reaches only the incarnation of an id that it was made for."""

import pytest

from kvwatch.engine_hooks.runtime import request_ids
from kvwatch.engine_hooks.runtime.settings import Settings
from kvwatch.engine_hooks.runtime.tenants import TenantSource
from kvwatch.engine_hooks.sglang import facts, front_ends
from kvwatch.engine_hooks.sglang.id_hooks import AliasHooks, IdHooks
from kvwatch.engine_hooks.sglang.record import record_of
from tests.rig.parts import Request
from tests.unit.hooks.handoffs import Thing


class Front:
    """The calls that the engine's tokenizing process makes."""

    def __init__(self, monkeypatch, tenant=None, is_whole=True, is_rust=False, **options):
        monkeypatch.setattr(front_ends, "uses_rust_server", lambda: is_rust)
        monkeypatch.setattr(facts, "read_options", lambda: {"tokenizer_worker_num": 1} | options)
        self.hooks = IdHooks(tenant and TenantSource.parse(tenant), lambda: is_whole)
        self.rid_to_state = {}

    def send(self, rid, **http):
        """Returns what the scheduler gets."""
        self.rid_to_state[rid] = Thing()
        req = Thing(rid=rid, input_ids=[1])
        plain = {"headers": {}, "url": Thing(path="/v1/completions")}
        self.hooks.after_open_request(None, self, req, Thing(**plain | http))

        def dispatch(_manager, sent):
            return sent.rid

        instead = self.hooks.before_dispatch(self, req)
        name = instead.call(dispatch) if instead else dispatch(self, req)
        assert req.rid == rid
        return name

    def addressees(self, *names):
        endings = [{"message": f"{name} failed"} for name in (*names, names[-1])]
        output = Thing(rids=list(names), finished_reasons=endings[:-1])
        abort = Thing(rid=names[-1], finished_reason=endings[-1])
        self.hooks.before_output(self, output)
        self.hooks.before_hear_abort(self, abort)
        assert (abort.rid in self.rid_to_state) == (output.rids[-1] in self.rid_to_state)
        assert [e["message"] for e in endings] == [f"{r} failed" for r in (*output.rids, abort.rid)]
        return [rid if rid in self.rid_to_state else None for rid in output.rids]


def test_only_the_latest_request_with_an_id_gets_output(monkeypatch):
    front = Front(monkeypatch)

    names = [front.send("same") for _ in range(3)]

    assert names[0] == "same" and all(name.startswith("same") for name in names)
    assert front.addressees(*names) == [None, None, "same"]
    assert front.addressees(names[0]) == [None]
    assert [request_ids.split(name) for name in names] == [("same", None)] * 3


def test_an_id_is_remembered_for_as_long_as_its_output_comes(monkeypatch):
    monkeypatch.setattr(request_ids, "REMEMBERED_IDS", 4)
    front = Front(monkeypatch)
    front.send("orphan")
    del front.rid_to_state["orphan"]

    for number in range(20):
        front.send(f"r{number}")
        front.addressees("orphan")

    assert front.send("orphan") != "orphan"


def test_with_several_workers_no_two_requests_share_a_name(monkeypatch):
    workers = [Front(monkeypatch, tokenizer_worker_num=2) for _ in range(2)]

    assert len({worker.send("same") for worker in workers}) == 2


@pytest.mark.parametrize(
    "situation",
    [{"is_whole": False}, {"language_only": True}, {"is_rust": True}, {"smg_grpc_mode": True}],
)
def test_no_alias_is_given_that_might_not_be_taken_off(monkeypatch, situation):
    front = Front(monkeypatch, **situation)

    assert [front.send("same") for _ in range(2)] == ["same"] * 2


def test_the_engine_can_abort_a_request_that_it_has_not_sent(monkeypatch):
    front, abort = Front(monkeypatch), Thing(rid="same", finished_reason=None)
    for _ in range(2):
        front.send("same")
    front.rid_to_state["same"].dispatched = False

    front.hooks.before_hear_abort(front, abort)

    assert abort.rid == "same"


def test_an_abort_that_has_overtaken_its_request_still_finds_it(monkeypatch):
    front = Front(monkeypatch, tokenizer_worker_num=2)

    instead = front.hooks.before_early_abort({"r"}, front.send("r"))

    assert instead.call(set.__contains__)


@pytest.mark.parametrize("table", ["turns", "req_nodes"])
def test_a_sessions_next_turn_finds_the_latest_with_that_id(table):
    names = ["one", request_ids.alias("two"), request_ids.alias("two", "ada")]
    session = Thing(**{table: dict.fromkeys(names)})
    turns = [Thing(rid=rid) for rid in ("one", "two", "three", None)]

    for turn in turns:
        AliasHooks().before_next_turn(session, Thing(session_params=turn))

    assert [turn.rid for turn in turns] == ["one", names[2], "three", None]


def test_a_scheduler_reads_an_alias_only_if_its_front_end_gives_them():
    req = Request(request_ids.alias("r", "ada"), [1])
    assert (record_of(req).id, record_of(req).tenant) == (req.rid, None)

    AliasHooks().after_arrive(None, req)

    assert (record_of(req).id, record_of(req).tenant) == ("r", "ada")


@pytest.mark.parametrize(
    ("setting", "http", "tenant"),
    [
        ("header:X-Tenant", {"headers": {"x-tenant": "a~kvwatch~b é"}}, "a~kvwatch~b é"),
        ("field:user", {"_json": {"user": 7}}, "7"),
        ("field: metadata.user_id", {"_json": {"metadata": {"user_id": "ada"}}}, "ada"),
        ("field:metadata", {"_json": {"metadata": {"note": "private"}}}, None),
        ("field:user.name", {"_json": {"user": "ada"}}, None),
        ("field:user", {"url": Thing(path="/generate"), "_body": b'{"user": "bo"}'}, "bo"),
        ("field:user", {}, None),
    ],
)
def test_the_tenant_reaches_the_scheduler_with_the_id(monkeypatch, setting, http, tenant):
    front = Front(monkeypatch, setting)

    name = front.send("r", **http)

    assert request_ids.split(name) == ("r", tenant)
    assert front.addressees(name) == ["r"]


def test_a_client_cannot_put_a_tenant_into_its_id(monkeypatch):
    forged = request_ids.alias("r", "another customer")

    assert request_ids.split(Front(monkeypatch, "field:user").send(forged)) == (forged, None)


@pytest.mark.parametrize("value", ["user", "header:", "header:Authorization", "field:prompt"])
def test_a_setting_that_names_no_tenant_or_a_secret_is_refused(monkeypatch, value):
    monkeypatch.setenv("KVWATCH_TENANT", value)

    settings = Settings.from_environment()

    assert settings.tenant is None
    assert f"KVWATCH_TENANT={value} " in settings.problems[0]
