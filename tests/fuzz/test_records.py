"""The records in the shared folder, the agent's database and etcd."""

import dataclasses
import itertools
import json
import math
import zlib

import pytest
from hypothesis import example
from hypothesis import strategies as st

from kvwatch.agent.checks.canary.timetable import Size, Timetable
from kvwatch.agent.config.sections import CanaryConfig
from kvwatch.agent.fleet import rpc
from kvwatch.agent.model import wire
from kvwatch.agent.model.members import Member
from kvwatch.agent.model.state import ModelState, SwitchState
from kvwatch.canary.model import Round
from kvwatch.core import records
from kvwatch.core.control import Control
from kvwatch.core.findings import Finding
from kvwatch.core.markers import CanaryKey
from kvwatch.core.messages import FormatError
from kvwatch.core.reports import EngineReport, Shutdown
from kvwatch.engines import hook_files
from tests.fuzz import damage, gate
from tests.fuzz.harness import fuzz, refusing
from tests.fuzz.samples import CONTROL, FINDING, NOW, REPORTS, TIMETABLE

_WHO = {"serial": 1, "node": "n", "by": "me", "reason": "why", "time": NOW, "since": NOW}
STATE = ModelState(
    name="m",
    trips={"a": _WHO | {"scope": "model", "node_id": "n", "engines": ["e:1"]}},
    cleared={"b": _WHO},
    enable=_WHO | {"outage": 1, "began": NOW, "forced": False},
    workers={
        "w": _WHO | {"out": True, "router": "r", "url": "u", "engine": None, "spec": {"a": 1}}
    },
)
REPLICA = SwitchState(
    deployment="default",
    models={"m": STATE},
    settings={
        "mode": _WHO | {"mode": "block", "shared": True},
        "silences": {"s": _WHO | {"model": None, "problem": None, "until": NOW}},
    },
)
MEMBER = Member(
    **dict.fromkeys(["id", "name", "host", "version", "mode"], "x"),
    models={"m": {"latched": True, "confirmed": True, "outage": 0, "actions": {"a": "done"}}},
    engines=[{"name": "e", "model": "m", "role": "decode", "state": "live", "url": None}],
    incidents=[{"id": 1, "model": "m"}],
)


def assert_storable(record):
    """SQLite, Prometheus and a JSON answer all take it."""
    text = json.dumps(dataclasses.asdict(record), ensure_ascii=False, allow_nan=False)
    numbers = []
    json.loads(text.encode(), parse_int=numbers.append)
    assert all(abs(int(number)) < 2**64 for number in numbers)


@fuzz(content=damage.json_bytes(records.encode(CONTROL)))
def test_a_control_file_is_refused_or_has_latches_that_an_agent_can_adopt(content):
    with refusing(FormatError):
        control = Control.decode(content)

        assert_storable(control)
        assert Control.decode(records.encode(control)) == control
        for latch in control.latches.values():
            assert isinstance(latch.since, int | float)
            assert isinstance(latch.serial, int)
            assert {type(text) for text in (latch.by, latch.reason, latch.origin)} == {str}
            assert isinstance(latch.finding_id, str | None)


@fuzz(content=damage.json_bytes(records.encode(CanaryKey("ab" * 32))))
def test_a_key_file_is_refused_or_holds_a_key(content):
    with refusing(FormatError):
        key = CanaryKey.decode(content)

        assert key
        assert CanaryKey.decode(records.encode(CanaryKey(key.hex()))) == key


@pytest.mark.parametrize("sample", [FINDING, Shutdown("e:1", NOW)], ids=["finding", "shutdown"])
@fuzz(data=st.data())
def test_a_record_of_the_hooks_is_refused_or_can_be_stored(sample, data):
    content = data.draw(damage.json_bytes(records.encode(sample)))

    with refusing(FormatError):
        record = hook_files.parse(content, type(sample))

        assert_storable(record)
        assert hook_files.parse(records.encode(record), type(sample)) == record


@fuzz(content=damage.json_bytes(*map(records.encode, REPORTS.values())))
def test_a_report_is_refused_or_can_be_judged(content):
    with refusing(FormatError):
        report = hook_files.parse(content, EngineReport)

        assert_storable(report)
        assert hook_files.parse(records.encode(report), EngineReport) == report
        gate.assert_usable([hook_files.engine([report])])


@fuzz(content=damage.json_bytes(REPLICA.encode()))
def test_a_replica_is_refused_or_merges_the_same_either_way(content):
    with refusing(FormatError):
        replica = SwitchState.decode(content)

        assert SwitchState.decode(replica.encode()) == replica
        replica.model_dump_json()
        assert replica.settings.merge(REPLICA.settings) == REPLICA.settings.merge(replica.settings)
        for state in replica.models.values():
            assert wire.changed(state.merge(STATE), name="m") == STATE.merge(state)


@fuzz(content=damage.json_bytes(MEMBER.encode()))
def test_a_member_is_refused_or_can_be_shown(content):
    wire.is_from_a_later_release(content)
    with refusing(FormatError):
        member = Member.decode(content)

        assert Member.decode(member.encode()) == member
        member.model_dump_json()


@fuzz(content=damage.json_bytes({"format": 1} | TIMETABLE))
@example(content=b'{"format": 1, "lanes": {"a": {"first_seen": 0, "slots": {}}}, "paid": {}}')
def test_a_timetable_is_refused_or_can_be_followed(content):
    with refusing(FormatError):
        timetable, config = hook_files.parse(content, Timetable), CanaryConfig()

        for name, size in itertools.product(timetable.lanes, Size):
            timetable.note(config, name, size, Round("m"), 1, NOW)
            assert math.isfinite(timetable.deadline_s(config, size))
        timetable.next(config, NOW)


_ANSWER = b'{"format": 1, "findings": [{"id": "f", "time": 1.5}]}'


@fuzz(
    content=damage.json_bytes(_ANSWER).map(zlib.compress) | damage.spliced(zlib.compress(_ANSWER))
)
def test_another_nodes_answer_is_always_a_message_that_can_be_passed_on(content):
    message = rpc._unpack(content)

    assert isinstance(message, dict)
    json.dumps(message, ensure_ascii=False, allow_nan=False).encode()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"[1]", "it is not a JSON object"),
        (b"{}", "it names no format"),
        (b'{"format": true}', "it names no format"),
        (b'{"format": "%s"}' % (b"x" * 5000), "it names no format"),
        (b'{"format": 2}', "it has format 2, and this release reads 1"),
    ],
    ids=range(5),
)
def test_a_wrong_envelope_is_named(content, cause):
    with pytest.raises(FormatError, match=f"^{cause}$"):
        records.decode(content)


@pytest.mark.parametrize(
    ("field", "value"),
    [("time", float("nan")), ("time", "inf"), ("time", 1e18), ("counts", {"pages": "9" * 400})],
    ids=range(4),
)
def test_a_number_that_cannot_be_stored_is_named(field, value):
    with pytest.raises(FormatError, match=f"^{field}"):
        hook_files.parse(records.encode(dataclasses.replace(FINDING, **{field: value})), Finding)


def test_a_lone_surrogate_costs_a_finding_only_that_character():
    content = records.encode(dataclasses.replace(FINDING, detail="a\ud800😀"))

    assert hook_files.parse(content, Finding) == dataclasses.replace(FINDING, detail="a\ufffd😀")


def test_an_endless_time_out_counts_as_unseen_and_keeps_its_report():
    setup = dataclasses.replace(REPORTS["decode"].setup, release_timeout_s=float("inf"))
    content = records.encode(dataclasses.replace(REPORTS["decode"], setup=setup))

    assert hook_files.parse(content, EngineReport).setup.release_timeout_s is None


def test_an_empty_key_is_no_key():
    with pytest.raises(FormatError, match="it holds no key"):
        CanaryKey.decode(records.encode(CanaryKey("")))


def test_a_latchs_wrong_field_is_named():
    content = records.encode(CONTROL).replace(b'"serial": 1', b'"serial": "one"')

    with pytest.raises(FormatError, match="serial"):
        Control.decode(content)
