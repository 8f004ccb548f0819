"""Everything that imports SGLang or differs between its versions.

Imports are late: the plugin loads before the engine has published its configuration.
"""

import functools
import os
import re
import socket
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from kvwatch.core.reports import (
    BATCH_BOUND,
    DEFERRED_RELEASE,
    LEAST_TRANSFER_TIMEOUT_S,
    RELEASE_TIMEOUT,
    TRANSFER_TIMEOUT,
    EngineFacts,
    Setup,
)

# Releases whose source the hooks were checked against, as inclusive ranges.
_KNOWN_VERSIONS = (((0, 5, 19), (0, 5, 23)), ((1, 0, 0), (1, 0, 1)))
# By exact class: a subclass may keep its pages somewhere else.
_KNOWN_POOLS = {
    *("MHATokenToKVPool", "MLATokenToKVPool", "DSATokenToKVPool"),
    *("SWAKVPool", "HybridLinearKVPool"),
}
_KNOWN_ALLOCATORS = {
    *("TokenToKVPoolAllocator", "PagedTokenToKVPoolAllocator", "SWATokenToKVPoolAllocator")
}

_SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"
_REQ = "sglang.srt.managers.schedule_batch.Req"
_PD = "sglang.srt.disaggregation"
# Hook name -> what it wraps.
TARGETS = {
    "start": f"{_SCHEDULER}.init_disaggregation",
    "ready": f"{_SCHEDULER}.get_init_info",
    "shutdown": f"{_SCHEDULER}.handle_shutdown",
    "describe": f"{_SCHEDULER}.get_internal_state",
    "sigterm": "sglang.srt.managers.tokenizer_manager.SignalHandler.sigterm_handler",
    "http": "sglang.srt.entrypoints.http_server._setup_and_run_http_server",
    "pull": "sglang.srt.managers.scheduler_components.request_receiver"
    ".SchedulerRequestReceiver._pull_raw_reqs",
    "abort": f"{_SCHEDULER}.abort_request",
    "admit": f"{_SCHEDULER}._add_request_to_queue",
    "arrive": f"{_REQ}.__init__",
    "reject": f"{_REQ}.set_finish_with_abort",
    "create_sender": f"{_PD}.prefill.PrefillBootstrapQueue.create_sender",
    "prepare_chunk": f"{_PD}.common.conn.CommonKVSender._prepare_send_indices",
    "queue_chunk": f"{_PD}.common.utils.FastQueue.put",
    "take_chunk": f"{_PD}.common.utils.FastQueue.get",
    "send_pages": f"{_PD}.mooncake.conn.MooncakeKVManager.send_kvcache",
    "send_row": f"{_PD}.mooncake.conn.MooncakeKVManager.send_aux",
    "reserve": f"{_PD}.decode.DecodePreallocQueue._pre_alloc",
    "offer": f"{_PD}.mooncake.conn.MooncakeKVReceiver.send_metadata",
    "offer_fake": f"{_PD}.fake.conn.FakeKVReceiver.send_metadata",
    "gate": f"{_PD}.utils._apply_metadata_gate",
}


def register(hook: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` is called with the original function, then its arguments."""
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register(TARGETS[hook], wrapper, HookType.AROUND)


def attached() -> dict[str, bool]:
    """SGLang only logs a missing target and carries on."""
    from sglang.srt.plugins.hook_registry import HookRegistry

    return {hook: target in HookRegistry._patched for hook, target in TARGETS.items()}


def is_known(version: str) -> bool:
    match = re.match(r"v?(\d+)\.(\d+)\.(\d+)", version)
    release = tuple(map(int, match.groups())) if match else ()
    return any(oldest <= release <= newest for oldest, newest in _KNOWN_VERSIONS)


def model_name() -> str:
    from sglang.srt.runtime_context import get_serving

    return str(get_serving().served_model_name)


def engine_name() -> str:
    from sglang.srt.runtime_context import get_serving

    return f"{socket.gethostname()}:{get_serving().port}"


def _parallel(scheduler: Any) -> Any:
    from sglang.srt.runtime_context import get_parallel

    return getattr(scheduler, "ps", None) or get_parallel()  # `ps` is gone from 0.5.22


def read_facts(scheduler: Any) -> EngineFacts:
    from sglang import __version__

    at = _parallel(scheduler)
    role = scheduler.disaggregation_mode.value
    return EngineFacts(
        engine=engine_name(),
        node=socket.gethostname(),
        rank=((at.dp_rank or 0) * at.pp_size + at.pp_rank) * at.tp_size + at.tp_rank,
        leader=at.pp_rank == at.attn_tp_rank == at.attn_cp_rank == 0,
        role="unified" if role == "null" else role,
        model=model_name(),
        version=__version__,
        pool_tokens=int(scheduler.max_total_num_tokens),
        page_size=int(scheduler.page_size),
        context_length=int(scheduler.model_config.context_len),
        input_limit=int(scheduler.max_req_input_len),
    )


def read_setup(scheduler: Any, transport: "Transport | None") -> Setup:
    from sglang.srt.environ import envs
    from sglang.srt.runtime_context import get_context

    options = get_context().resolved_server_args_dict()
    dtype = str(scheduler.token_to_kv_pool_allocator.get_kvcache().dtype)
    bound = getattr(envs, BATCH_BOUND, None)  # from 0.5.20
    timeout = re.match(r"\s*\d+", os.environ.get(TRANSFER_TIMEOUT, "30"))
    return Setup(
        transport=transport.backend if transport else None,
        auto_truncate=bool(options["allow_auto_truncate"]),
        kv_dtype=dtype.removeprefix("torch."),
        kv_dtype_follows=str(options["dtype"]) if options["kv_cache_dtype"] == "auto" else None,
        deferred_release=bool(getattr(envs, DEFERRED_RELEASE).get()),
        release_timeout_s=float(getattr(envs, RELEASE_TIMEOUT).get()),
        batch_pages=int(bound.get()) if bound is not None else 0,
        transfer_timeout_s=max(LEAST_TRANSFER_TIMEOUT_S, float(timeout[0]) if timeout else 0),
        page_bytes=int(sum(transport.kv_args.kv_item_lens)) if transport else None,
        engine_checksum=bool(options.get("disaggregation_enable_kv_checksum")),
        engine_canary=options["kv_canary"] != "none",
    )


@dataclass(frozen=True, kw_only=True)
class Transport:
    """How one rank of a prefill or decode node moves KV."""

    backend: str
    kv_args: Any
    metadata: Any
    page_size: int
    device: str
    known_pool: bool
    pipelined: bool
    # Each rank holds only some of a request's positions or layers.
    split: bool


def _kv_manager(scheduler: Any) -> Any:
    queue = scheduler.disagg_prefill_bootstrap_queue
    return (scheduler.disagg_decode_prealloc_queue if queue is None else queue).kv_manager


def read_transport(scheduler: Any) -> Transport:
    manager = _kv_manager(scheduler)
    allocator = scheduler.token_to_kv_pool_allocator
    pool = allocator.get_kvcache()
    device = scheduler.req_to_token_pool.req_to_token.device
    widths = (manager.pp_size, manager.attn_cp_size, manager.dcp_size)
    return Transport(
        backend=scheduler.transfer_backend.value,
        kv_args=manager.kv_args,
        metadata=scheduler.disagg_metadata_buffers,
        page_size=int(allocator.page_size),
        device=str(device),
        known_pool=type(pool).__name__ in _KNOWN_POOLS
        and type(allocator).__name__ in _KNOWN_ALLOCATORS
        and device.type in ("cpu", "cuda")
        and not scheduler.enable_hisparse,
        pipelined=manager.pp_size > 1,
        split=max(*widths, getattr(manager, "kv_shard_size", 1)) > 1,  # sharding is from 0.5.23
    )


def offers_device_pages(keywords: dict[str, Any]) -> bool:
    """From 0.5.22, `send_metadata` can offer pages in host memory instead."""
    return bool(getattr(keywords.get("destination"), "name", "DEVICE") == "DEVICE")


def wait_for_forward(scheduler: Any) -> None:
    """Order the current stream behind the forward pass. The host does not wait."""
    if scheduler.req_to_token_pool.req_to_token.is_cuda:
        scheduler.device_module.current_stream().wait_stream(scheduler.forward_stream)


def is_fake_transfer(req: Any) -> bool:
    from sglang.srt.disaggregation.utils import _is_fake_transfer

    return bool(_is_fake_transfer(req))


def receiving(scheduler: Any) -> list[Any]:
    """The requests whose pages have been offered to prefill, and may be being written."""
    queue = scheduler.disagg_decode_transfer_queue.queue
    return [item.req for item in (queue if isinstance(queue, list) else queue.items())]  # 1.0


def carrier(order: dict[str, Any], *, abort_all: bool) -> Any:
    """An order travels as an abort, which the engine already takes to every rank in step."""
    from sglang.srt.managers.io_struct import AbortReq

    no_request = f"kvwatch-{uuid.uuid4().hex}"
    return AbortReq(rid=no_request, abort_all=abort_all, finished_reason={"kvwatch": order})


def order_in(message: Any) -> dict[str, Any] | None:
    reason = getattr(message, "finished_reason", None)
    return reason.get("kvwatch") if isinstance(reason, dict) else None


def fail_running(scheduler: Any, message: str) -> None:
    """Give the requests that were just aborted a 503, or they would end as a short 200."""
    for req in scheduler.collect_inflight_reqs():
        if req.to_finish is not None:
            req.to_finish.message = message
            req.to_finish.status_code = HTTPStatus.SERVICE_UNAVAILABLE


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
    manager = _kv_manager(scheduler)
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


def add_middleware(middleware: type, **options: Any) -> None:
    from sglang.srt.entrypoints.http_server import app

    app.add_middleware(middleware, **options)


def skip_warm_up_if(skip: Callable[[], bool], server_options: dict[str, Any]) -> None:
    """Rewrite the options of `_setup_and_run_http_server`. A refused warm-up is fatal."""
    from sglang.srt.entrypoints import http_server

    warm_up = server_options["execute_warmup_func"]

    def maybe_warm_up(*args: Any, **kwargs: Any) -> Any:
        if not skip():
            return warm_up(*args, **kwargs)
        http_server._global_state.tokenizer_manager.server_status = http_server.ServerStatus.Up
        return True

    server_options["execute_warmup_func"] = maybe_warm_up
