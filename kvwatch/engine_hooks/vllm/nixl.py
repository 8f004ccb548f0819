"""Gives decode the key to a prefill node's stamps, by way of NIXL's own handshake.

That goes from engine to engine, so no caller sees the key, and a caller cannot hide that a node has
one. It needs no agent and no setting. An engine without hooks ignores the extra field.
"""

import contextlib
import json
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from kvwatch.engine_hooks.runtime import patching
from kvwatch.engine_hooks.runtime.reporter import place_of

# Among a request's `kv_transfer_params`.
STAMP = "kvwatch_stamp"
# It ends with the stamp's version, so hooks that could not read a stamp find no key for it.
_KEY = "kvwatch_key_1"
_MOST_PEERS = 4096
# They decide what decode reads and until when, and what vLLM's own checksum expects. A router may
# change the rest.
_SIGNED = (
    *("remote_engine_id", "remote_request_id", "remote_block_ids", "remote_num_tokens"),
    *("remote_blocks_expiry_time", "remote_lease_extension", "tp_size", "kv_checksums"),
)


def signed_parameters(parameters: Mapping[str, Any]) -> bytes:
    """Times count in whole seconds, as a router may write a float in its own way."""
    given = map(parameters.get, _SIGNED)
    values = [round(v) if isinstance(v, float) and math.isfinite(v) else v for v in given]
    return json.dumps(values, default=repr).encode()


def offer_key(connector: Any, key: bytes) -> None:
    served = connector.connector_scheduler._handshake_data
    served |= _with_key(served, key)


def keeping_key(connector: Any, key: bytes, renew: Callable[[], Any]) -> Any:
    """vLLM's new answers go to a copy first. A peer would drop its key for one without."""
    scheduler = connector.connector_scheduler
    served = scheduler._handshake_data
    scheduler._handshake_data = renewed = dict(served)
    try:
        return renew()
    finally:
        scheduler._handshake_data = served
        served |= _with_key(renewed, key)


def _with_key(answers: Mapping[Any, bytes], key: bytes) -> dict[Any, bytes]:
    from msgspec import msgpack

    return {rank: msgpack.encode(msgpack.decode(a) | {_KEY: key}) for rank, a in answers.items()}


class PeerKeys:
    """In a worker. It reads the answers of vLLM's own handshakes, which come one at a time."""

    def __init__(self) -> None:
        from vllm.distributed import get_tensor_model_parallel_rank
        from vllm.distributed.kv_transfer import get_kv_transfer_group
        from vllm.distributed.kv_transfer.kv_connector.v1.nixl import base_worker

        self._keys: dict[str, bytes] = {}
        self._error: str | None = None
        self._answers: list[bytes] = []
        if get_tensor_model_parallel_rank() == 0:
            patching.wrap(get_kv_transfer_group().connector_worker, "_nixl_handshake", self._shake)
            patching.wrap(base_worker, "zmq_ctx", self._connect)

    def key_of(self, engine_id: str) -> bytes | None:
        return self._keys.get(engine_id)

    def take_error(self) -> str | None:
        error, self._error = self._error, None
        return error

    def _shake(self, shake: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        from msgspec import msgpack

        self._answers.clear()
        # A caller can bring about a handshake, so the old key holds if that fails.
        result = shake(*args, **kwargs)
        try:
            _host, _port, _ranks, engine_id, *_ = args
            if isinstance(key := msgpack.decode(self._answers[0]).get(_KEY), bytes):
                self._keys[engine_id] = key
            else:
                self._keys.pop(engine_id, None)
            if len(self._keys) > _MOST_PEERS:
                del self._keys[next(iter(self._keys))]
        except Exception as error:
            self._error = place_of(error)
        return result

    @contextlib.contextmanager
    def _connect(self, connect: Callable[..., Any], *args: Any, **kwargs: Any) -> Iterator[Any]:
        with connect(*args, **kwargs) as socket:
            yield _Recorded(socket, self._answers)


class _Recorded:
    """A socket whose answers are kept whole. vLLM keeps only the fields that it knows."""

    def __init__(self, socket: Any, answers: list[bytes]) -> None:
        self._socket, self._answers = socket, answers

    def __getattr__(self, name: str) -> Any:
        return getattr(self._socket, name)

    def recv_multipart(self, *args: Any, **kwargs: Any) -> Any:
        parts = self._socket.recv_multipart(*args, **kwargs)
        self._answers += parts[:1]
        return parts
