"""Output reaches only the incarnation of an id that it was made for."""

import pytest

from kvwatch.engine_hooks.runtime import request_ids
from kvwatch.engine_hooks.runtime.settings import Settings
from kvwatch.engine_hooks.runtime.tenants import TenantSource
from kvwatch.engine_hooks.sglang import facts
from kvwatch.engine_hooks.sglang.id_hooks import IdHooks
from tests.unit.hooks.handoffs import Thing


class Front:
    """The calls that the engine's tokenizing process makes."""

    def __init__(self, monkeypatch, tenant=None, is_whole=True, **options):
        monkeypatch.setattr(facts, "read_options", lambda: {"tokenizer_worker_num": 1} | options)
        self.hooks = IdHooks(tenant and TenantSource.parse(tenant), lambda: is_whole)
        self.rid_to_state = {}

    def send(self, rid, session=None, **http):
        """Returns what the scheduler gets."""
        self.rid_to_state[rid] = Thing()
        req = Thing(rid=rid, input_ids=[1], session_params=session)
        self.hooks.after_open_request(None, self, req, Thing(**{"headers": {}} | http))

        def dispatch(_manager, sent):
            return sent.rid, session and sent.session_params.rid

        instead = self.hooks.before_dispatch(self, req)
        name, self.earlier_turn = instead.call(dispatch) if instead else dispatch(self, req)
        assert req.rid == rid
        return name

    def addressees(self, *names):
        output, abort = Thing(rids=list(names)), Thing(rid=names[-1])
        self.hooks.before_output(self, output)
        self.hooks.before_hear_abort(self, abort)
        assert (abort.rid in self.rid_to_state) == (output.rids[-1] in self.rid_to_state)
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


@pytest.mark.parametrize("situation", [{"is_whole": False}, {"language_only": True}])
def test_no_alias_is_given_that_might_not_be_taken_off(monkeypatch, situation):
    front = Front(monkeypatch, **situation)

    assert [front.send("same") for _ in range(2)] == ["same"] * 2


def test_a_sessions_next_turn_finds_the_one_that_had_an_alias(monkeypatch):
    front = Front(monkeypatch)
    front.send("turn-1", Thing(id="one", rid=None))
    name = front.send("turn-1", Thing(id="other", rid=None))

    front.send("turn-2", Thing(id="other", rid="turn-1"))
    assert front.earlier_turn == name != "turn-1"
    front.send("turn-3", Thing(id="one", rid="turn-1"))
    assert front.earlier_turn == "turn-1"


@pytest.mark.parametrize(
    ("setting", "http", "tenant"),
    [
        ("header:X-Tenant", {"headers": {"x-tenant": "a~kvwatch~b é"}}, "a~kvwatch~b é"),
        ("field:user", {"_json": {"user": 7}}, "7"),
        ("field: metadata.user_id", {"_json": {"metadata": {"user_id": "ada"}}}, "ada"),
        ("field:metadata", {"_json": {"metadata": {"note": "private"}}}, None),
        ("field:user.name", {"_json": {"user": "ada"}}, None),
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
