"""Admits, refuses and aborts the engine's requests."""

import functools
import json
import uuid
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

from kvwatch.engine_hooks.sglang.transports import kv_manager

_ORDER = "kvwatch-order:"


def is_fake_transfer(req: Any) -> bool:
    from sglang.srt.disaggregation.utils import _is_fake_transfer

    return bool(_is_fake_transfer(req))


def is_health_check(req: Any) -> bool:
    """Any client can ask for a fake transfer, but one token in and one out reads no cached KV."""
    is_trivial = len(req.origin_input_ids) == 1 and req.sampling_params.max_new_tokens in (0, 1)
    return is_trivial and is_fake_transfer(req)


def is_aborted(req: Any) -> bool:
    return "FINISH_ABORT" in {type(end).__name__ for end in (req.to_finish, req.finished_reason)}


def receiving(scheduler: Any) -> list[Any]:
    """The requests whose pages have been offered to prefill, and may be being written."""
    queue = scheduler.disagg_decode_transfer_queue.queue
    return [item.req for item in (queue if isinstance(queue, list) else queue.items())]  # 1.0


def carrier(order: dict[str, Any], *, abort_all: bool) -> Any:
    """An order travels as an abort, which the engine already takes to every rank in step.

    It rides in the address for replies, as an abort gets none. The reason is copied to clients, and
    the engine makes aborts of its own with ids that clients chose.
    """
    from sglang.srt.managers.io_struct import AbortReq

    no_request, address = f"kvwatch-{uuid.uuid4().hex}", _ORDER + json.dumps(order)
    return AbortReq(rid=no_request, abort_all=abort_all, http_worker_ipc=address)


def _carries_order(message: Any) -> bool:
    address = getattr(message, "http_worker_ipc", None)
    return isinstance(address, str) and address.startswith(_ORDER)


def order_in(message: Any) -> Any:
    """None unless it is a carrier."""
    return json.loads(message.http_worker_ipc[len(_ORDER) :]) if _carries_order(message) else None


def drop_order(message: Any) -> None:
    if _carries_order(message):
        message.http_worker_ipc = None


def unavailable(message: str) -> Any:
    """A reason for a request's end that every front end turns into a 503."""
    from sglang.srt.managers.schedule_batch import FINISH_ABORT

    return FINISH_ABORT(message, HTTPStatus.SERVICE_UNAVAILABLE)


def misses_aborts(scheduler: Any) -> bool:
    """Before 0.5.23 the Rust server hears only of the requests that end in the output stream."""
    return scheduler.rust_server is not None and not hasattr(scheduler.rust_server, "push_abort")


def stream_refusal(scheduler: Any, req: Any, message: str) -> None:
    """Only tells the client. The engine releases what the request holds."""
    req.finished_reason, req.return_logprob = unavailable(message), False
    scheduler.output_streamer.stream_output([req], False)


def leaves_decode_waiting(scheduler: Any, req: Any) -> bool:
    """For a request that prefill drops from its queue. Once it has sent pages, more may land."""
    return scheduler.disaggregation_mode.value == "prefill" and not req.start_send_idx


def refuse(scheduler: Any, req: Any, message: str) -> None:
    """Never through `set_finish_with_abort`: on 0.5.19 its stub prompt is the leak itself."""
    from sglang.srt.disaggregation.utils import prepare_abort

    prepare_abort(req, message, status_code=HTTPStatus.SERVICE_UNAVAILABLE)
    if hasattr(scheduler, "request_retirer"):  # 1.0
        scheduler.request_retirer.retire_unadmitted(req)
    elif hasattr(scheduler, "retire_unadmitted_request"):  # 0.5.22
        scheduler.retire_unadmitted_request(req)
    else:
        scheduler.output_streamer.stream_output([req], req.return_logprob)


def peer_notifier(scheduler: Any, req: Any, message: str) -> Callable[[], bool] | None:
    """What tells the other role that this request will not come. Safe to call on any thread."""
    if scheduler.disaggregation_mode.value == "null" or req.bootstrap_room is None:
        return None
    manager = kv_manager(scheduler)
    if scheduler.disaggregation_mode.value == "prefill":
        return functools.partial(_fail_decode, manager, req.bootstrap_room, message)
    if not (req.bootstrap_host and req.bootstrap_port):
        return None
    from sglang.srt.disaggregation.decode import _bootstrap_addr

    peer = (_bootstrap_addr(req), req.bootstrap_room)
    return functools.partial(_abort_prefill, manager, scheduler.transfer_backend, *peer)


def _fail_decode(manager: Any, room: int, message: str) -> bool:
    """Possible once decode's handshake has arrived."""
    from sglang.srt.disaggregation.base.conn import KVPoll

    infos = list(manager.transfer_infos.pop(room, {}).values())
    if not infos:
        return False
    manager.request_status.pop(room, None)
    manager.req_to_decode_prefix_len.pop(room, None)
    targets = [(info.endpoint, info.dst_port) for info in infos]
    if hasattr(manager, "send_kv_status_message"):  # 0.5.20
        manager.send_kv_status_message(
            targets=targets, bootstrap_room=room, status=KVPoll.Failed, failure_reason=message
        )
    elif hasattr(manager, "sync_status_to_decode_endpoint"):  # Mooncake alone
        for host, port in targets:
            manager.sync_status_to_decode_endpoint(host, port, room, KVPoll.Failed, 0)
    return True


def _abort_prefill(manager: Any, backend: Any, address: str, room: int) -> bool:
    """Prefill does not say whether it knew the room, so this is never certain."""
    from sglang.srt.disaggregation.utils import KVClassType, get_kv_class

    if not manager.try_ensure_parallel_info(address):
        return True  # there is no such prefill node
    for dp_rank in range(manager.prefill_info_table[address].dp_size):
        receiver = get_kv_class(backend, KVClassType.RECEIVER)(manager, address, room)
        receiver.init(dp_rank)
        receiver.abort()
        receiver.clear()
    with manager.failure_lock:
        manager.failure_records.pop(room, None)
    return False


def withhold_output(req: Any, message: str) -> None:
    """For a request that has ended: its client gets an error, and nothing that it has not had."""
    from sglang.srt.managers.schedule_batch import FINISH_ABORT

    req.finished_reason = FINISH_ABORT(message, HTTPStatus.INTERNAL_SERVER_ERROR)
    # The size of a wrong prefix hit would tell what another tenant has sent.
    req.finished_len, req.cached_tokens = req.send_token_offset, 0
    for extra in ("logprob", "hidden_states", "sampling_mask", "routed_experts", "indexer_topk"):
        if getattr(req, f"return_{extra}", False):
            setattr(req, f"return_{extra}", False)
