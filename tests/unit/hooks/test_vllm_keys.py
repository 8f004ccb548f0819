"""A prefill engine's key on its way through NIXL's handshake, with stand-ins for vLLM's ends."""

import contextlib
import sys
from types import SimpleNamespace

import pytest
from msgspec import msgpack

from kvwatch.engine_hooks.vllm import nixl

_RANKS = [(0, 0), (0, 1)]
_NIXL = "vllm.distributed.kv_transfer.kv_connector.v1.nixl"


def _prefill(key=None):
    answers = dict.fromkeys(_RANKS, msgpack.encode({"memory": "first"}))
    connector = SimpleNamespace(connector_scheduler=SimpleNamespace(_handshake_data=answers))
    if key:
        nixl.offer_key(connector, key)
    return connector, answers


@pytest.fixture
def decode(monkeypatch):
    """A peer's answers stand for its address."""

    def connect(answer):
        return contextlib.nullcontext(SimpleNamespace(recv_multipart=lambda: [answer, b"clock"]))

    def shake(answers, _port, _ranks, _engine_id, *, is_refused=False):
        with module.zmq_ctx(answers[_RANKS[-1]]) as socket:
            answer, _clock = socket.recv_multipart()
        if is_refused:
            raise RuntimeError("another engine's id")
        return msgpack.decode(answer)["memory"]

    module, worker = SimpleNamespace(zmq_ctx=connect), SimpleNamespace(_nixl_handshake=shake)
    group = SimpleNamespace(connector_worker=worker)
    for name, members in {
        "vllm.distributed": {"get_tensor_model_parallel_rank": lambda: 0},
        "vllm.distributed.kv_transfer": {"get_kv_transfer_group": lambda: group},
        _NIXL: {"base_worker": module},
    }.items():
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(**members))
    keys = nixl.PeerKeys()
    yield keys, lambda answers, name, **more: worker._nixl_handshake(answers, 0, 1, name, **more)
    assert keys.take_error() is None


def test_each_peer_has_its_own_key_until_it_comes_back_without_hooks(decode):
    keys, shake = decode

    assert [shake(_prefill(name.encode())[1], name) for name in "ab"] == ["first", "first"]
    assert [keys.key_of(name) for name in "abc"] == [b"a", b"b", None]

    shake(_prefill()[1], "a")
    assert [keys.key_of(name) for name in "ab"] == [None, b"b"]


def test_a_handshake_that_vllm_refuses_changes_no_key_and_leaves_no_answer_behind(decode):
    keys, shake = decode
    shake(_prefill(b"a")[1], "a")

    with pytest.raises(RuntimeError, match="another engine's id"):
        shake(_prefill(b"other")[1], "a", is_refused=True)
    shake(_prefill(b"b")[1], "b")

    assert [keys.key_of(name) for name in "ab"] == [b"a", b"b"]


def test_a_peer_gets_the_key_even_while_prefill_renews_its_answers(decode):
    (keys, shake), (connector, answers) = decode, _prefill(b"a")

    def renew():
        for rank in _RANKS:
            connector.connector_scheduler._handshake_data[rank] = msgpack.encode({"memory": "new"})
        shake(answers, "early")

    nixl.keeping_key(connector, b"a", renew)

    assert shake(answers, "late") == "new"
    assert [keys.key_of(name) for name in ("early", "late")] == [b"a", b"a"]
    assert connector.connector_scheduler._handshake_data is answers
