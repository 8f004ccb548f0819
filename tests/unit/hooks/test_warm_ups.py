"""Warm-up under a latch. tests/engine/test_front_ends.py runs it behind the real front ends."""

import asyncio
import pickle
import sys
import threading
from types import SimpleNamespace

import pytest

from kvwatch.core import records
from kvwatch.core.control import Control
from kvwatch.core.folder import write_atomically
from kvwatch.engine_hooks.runtime.settings import Settings
from kvwatch.engine_hooks.sglang import facts, front_ends, plugin
from tests.unit.hooks.test_latch import LATCH
from tests.unit.samples import MODEL


class Engine:
    """Its warm-up kills it when refused, as each of SGLang's does."""

    def __init__(self, folder, reporter):
        self.events, self.meanwhile = [], lambda: None
        self.is_refused = False
        self._folder, self.hook = (
            folder,
            plugin.build(Settings(folder), reporter).dispatcher.wrapper,
        )

    def latch(self):
        control = Control(latches={MODEL: LATCH})
        write_atomically(self._folder.control, records.encode(control), durable=False)
        self.is_refused = True

    def kill(self):
        self.hook("kill")(lambda _pid: self.events.append("killed"), 1)

    def warm_up(self, _server_args):
        self.events.append("sent")
        self.meanwhile()
        if self.is_refused:
            self.kill()
        return not self.is_refused


@pytest.fixture
def engine(folder, reporter, monkeypatch):
    engine = Engine(folder, reporter)
    monkeypatch.setattr(facts, "model_name", lambda: MODEL)
    monkeypatch.setattr(front_ends, "http_warm_up", lambda: engine.warm_up)
    return engine


@pytest.fixture(params=["one server", "a worker", "rust", "grpc"])
def start(request, engine, monkeypatch):
    """Returns whether the front end goes on to serve."""
    monkeypatch.setattr(front_ends, "mark_up", lambda _server_args: None)
    grpc = SimpleNamespace(_execute_grpc_server_warmup=engine.warm_up)
    monkeypatch.setitem(sys.modules, "smg_grpc_servicer.sglang", SimpleNamespace(server=grpc))

    def wait_and_warm_up(server_args, execute_warmup_func=engine.warm_up):
        return execute_warmup_func(server_args)

    given = {"execute_warmup_func": engine.warm_up} if request.param == "one server" else {}
    return {
        "rust": lambda: engine.hook("stock_warm_up")(engine.warm_up, None),
        "grpc": lambda: engine.hook("grpc")(lambda: grpc._execute_grpc_server_warmup(None)),
    }.get(request.param, lambda: engine.hook("warm_up")(wait_and_warm_up, server_args=0, **given))


def test_without_a_latch_the_warm_up_runs(engine, start):
    assert (start(), engine.events) == (True, ["sent"])


def test_under_a_latch_no_warm_up_is_sent(engine, start):
    engine.latch()

    assert (start(), engine.events) == (True, [])


def test_a_latch_that_cuts_the_warm_up_short_does_not_kill_the_engine(engine, start):
    engine.meanwhile = engine.latch

    assert (start(), engine.events) == (True, ["sent"])


def test_a_warm_up_that_fails_by_itself_still_kills_the_engine(engine, start):
    engine.is_refused = True

    assert (start(), engine.events) == (False, ["sent", "killed"])


def test_a_latch_keeps_nothing_else_from_killing_the_engine(engine, start):
    def crash_elsewhere():
        engine.latch()
        thread = threading.Thread(target=engine.kill)
        thread.start()
        thread.join()

    engine.meanwhile = crash_elsewhere
    start()
    engine.kill()

    assert engine.events == ["sent", "killed", "killed"]


def test_named_warm_ups_are_left_out_only_under_a_latch(engine):
    async def execute(_mode, names, _manager):
        return names

    def run():
        return asyncio.run(engine.hook("named_warm_ups")(execute, "null", ["shapes"], None))

    assert run() == ["shapes"]
    engine.latch()
    assert run() == []


def test_a_worker_loads_the_plugins_and_gets_the_engines_own_data(engine, monkeypatch):
    plugins = SimpleNamespace(load_plugins=lambda: engine.events.append("loaded"))
    monkeypatch.setitem(sys.modules, "sglang.srt.plugins", plugins)

    shared = engine.hook("workers")(lambda *all_: pickle.dumps(all_), "ports", "args", {"limit": 9})

    *_, info = pickle.loads(shared)
    assert (type(info), info, engine.events) == (dict, {"limit": 9}, ["loaded"])
