"""Each hook: what it wraps, and which checks need it."""

import functools
import pkgutil
from collections.abc import Callable, Iterable
from typing import Any

from kvwatch.core.reports import Check
from kvwatch.engine_hooks.runtime.hooks import ROLES, Hook
from kvwatch.engine_hooks.sglang import input_hooks, memory, state_hooks, tier_hooks, transports
from kvwatch.support import releases
from kvwatch.support.coverage import FOLLOWS_ALL_SINCE

_MANAGERS = "sglang.srt.managers"
_SCHEDULER, _REQ = f"{_MANAGERS}.scheduler.Scheduler", f"{_MANAGERS}.schedule_batch.Req"
_TOKENIZER = f"{_MANAGERS}.tokenizer_manager.TokenizerManager"
_EARLY_ABORTS = f"{_MANAGERS}.pending_abort_table.PendingAbortTable"
_GRAPHS = "sglang.srt.model_executor.runner_backend.full_cuda_graph_backend.FullCudaGraphBackend"
_RUNNER = "sglang.srt.model_executor.model_runner.ModelRunner"
_PARTS = f"{_MANAGERS}.scheduler_components"
_CACHE, _PD = "sglang.srt.mem_cache.common", "sglang.srt.disaggregation"
_HTTP = "sglang.srt.entrypoints.http_server"
_MEMORY_SAVER = "sglang.srt.utils.torch_memory_saver_adapter._TorchMemorySaverAdapterReal"
_LATCH, _LEDGER = (Check.LATCH,), (Check.OWNERSHIP,)
_LENGTH, _CHECKSUM = (Check.LENGTH,), (Check.CHECKSUM,)
_PREFILL, _DECODE = ("prefill",), ("decode",)
_INPUTS, _METADATA = (Check.INPUTS,), (Check.METADATA,)
_STATE, _BLOCKING = (Check.STATE_OWNERSHIP,), (Check.HANDOFF_BLOCKING,)
_POOLS = "sglang.srt.mem_cache"
_TOKENS = f"{_POOLS}.allocator.token.TokenToKVPoolAllocator"
_PAGES = f"{_POOLS}.allocator.paged.PagedTokenToKVPoolAllocator"
_SLOTS, _STATES = f"{_POOLS}.allocator.mamba.MambaSlotAllocator", f"{_POOLS}.memory_pool.MambaPool"
_TREE = f"{_POOLS}.unified_radix_cache.UnifiedRadixCache"
_STORAGE = f"{_POOLS}.static_kv_storage.StaticKVStorage"
_CONTROLLER = f"{_POOLS}.hybrid_cache.hybrid_cache_controller.HybridCacheController"
_COMMON = f"{_PD}.common.conn.CommonKVManager"
_FREES = (f"{_TOKENS}.free", f"{_PAGES}._release_page_ids")


def _of_transports(method: str) -> tuple[str, ...]:
    return f"{_PD}.mooncake.conn.MooncakeKV{method}", f"{_PD}.nixl.conn.NixlKV{method}"


def _newer(
    name: str,
    method: str,
    owners: Callable[[Any], Iterable[Any]],
    needed_by: tuple[Check, ...] = _LEDGER,
    roles: tuple[str, ...] = ROLES,
) -> Hook:
    """On a method of the objects that only some engines have. `method` is its dotted name."""

    def target(scheduler: Any) -> list[tuple[Any, str]]:
        return [(owner, method.rpartition(".")[2]) for owner in owners(scheduler)]

    return Hook(name, target, needed_by, roles, since=FOLLOWS_ALL_SINCE, methods=(method,))


_HOOKS = (
    Hook("start", f"{_SCHEDULER}.init_disaggregation"),
    Hook("ready", f"{_SCHEDULER}.get_init_info"),
    Hook("shutdown", f"{_SCHEDULER}.handle_shutdown"),
    Hook("describe", f"{_SCHEDULER}.get_internal_state"),
    Hook("sigterm", f"{_MANAGERS}.tokenizer_manager.SignalHandler.sigterm_handler"),
    Hook("http", f"{_HTTP}.set_global_state"),
    Hook("workers", f"{_MANAGERS}.multi_tokenizer_mixin.write_data_for_multi_tokenizer"),
    Hook("warm_up", f"{_HTTP}._wait_and_warmup"),
    Hook("stock_warm_up", f"{_HTTP}._execute_server_warmup"),
    Hook("named_warm_ups", "sglang.srt.entrypoints.warmup.execute_warmups"),
    Hook("rust", f"{_SCHEDULER}.maybe_init_rust_server"),
    Hook("grpc", "sglang.srt.entrypoints.grpc_server.serve_grpc", until=(1, 0, 0)),
    Hook("open_request", f"{_TOKENIZER}._init_req_state"),
    Hook("dispatch", f"{_TOKENIZER}._dispatch_to_scheduler"),
    Hook("output", f"{_TOKENIZER}._handle_batch_output"),
    Hook("hear_abort", f"{_TOKENIZER}._handle_abort_req"),
    Hook("early_abort", f"{_EARLY_ABORTS}.consume", since=(1, 0, 1)),
    Hook("drop_abort", f"{_EARLY_ABORTS}.discard", since=(1, 0, 1)),
    Hook("next_turn", "sglang.srt.session.session_controller.Session.create_req"),
    Hook("kill", "sglang.srt.utils.kill_process_tree"),
    Hook("pull", f"{_PARTS}.request_receiver.SchedulerRequestReceiver._pull_raw_reqs", _LATCH),
    Hook("abort", f"{_SCHEDULER}.abort_request", _LATCH),
    Hook(
        "send_abort",
        f"{_SCHEDULER}.send_abort_output",
        since=(0, 5, 23),
        older=f"{_PARTS}.output_sender.SenderWrapper.send_output",
    ),
    Hook("admit", f"{_SCHEDULER}._add_request_to_queue", _LATCH),
    Hook("arrive", f"{_REQ}.__init__", _LENGTH + _LEDGER),
    Hook("reject", f"{_REQ}.set_finish_with_abort", _LENGTH),
    Hook(
        "new_weights",
        f"{_PARTS}.weight_updater.SchedulerWeightUpdaterManager.record_weight_version_after_update",
    ),
    Hook("fill_row", f"{_PD}.utils.MetadataBuffers.set_buf", _METADATA, _PREFILL),
    Hook(
        "take_row", f"{_PD}.decode.DecodeTransferQueue._commit_transfer_to_req", _METADATA, _DECODE
    ),
    Hook("create_sender", f"{_PD}.prefill.PrefillBootstrapQueue.create_sender", _LENGTH, _PREFILL),
    Hook(
        "prepare_chunk",
        f"{_PD}.common.conn.CommonKVSender._prepare_send_indices",
        _LENGTH,
        _PREFILL,
    ),
    # A chunk is made on the scheduler's thread, but may be held and then queued by another.
    Hook("queue_chunk", f"{_PD}.common.utils.TransferKVChunk.__init__", _CHECKSUM, _PREFILL),
    Hook("take_chunk", f"{_PD}.common.utils.FastQueue.get", _CHECKSUM, _PREFILL),
    Hook(
        "send_pages",
        transports.of_manager("send_kvcache"),
        _CHECKSUM,
        _PREFILL,
        methods=_of_transports("Manager.send_kvcache"),
    ),
    Hook(
        "send_row",
        transports.of_manager("send_aux"),
        _CHECKSUM,
        _PREFILL,
        methods=_of_transports("Manager.send_aux"),
    ),
    _newer("conclude", f"{_COMMON}.conclude_transfer", transports.managers, _CHECKSUM, _PREFILL),
    _newer(
        "send_status", f"{_COMMON}.send_kv_status_message", transports.managers, _CHECKSUM, _PREFILL
    ),
    _newer(
        "hear_status", f"{_COMMON}.apply_prefill_status", transports.managers, _CHECKSUM, _DECODE
    ),
    _newer(
        "reserve_host",
        f"{_PD}.decode.DecodePreallocQueue._pre_alloc_host",
        transports.host_receivers,
        _LENGTH,
        _DECODE,
    ),
    Hook("reserve", f"{_PD}.decode.DecodePreallocQueue._pre_alloc", _LENGTH, _DECODE),
    Hook(
        "offer",
        transports.offering,
        _CHECKSUM,
        _DECODE,
        methods=_of_transports("Receiver.send_metadata"),
    ),
    Hook(
        "offer_fake",
        f"{_PD}.fake.conn.FakeKVReceiver.send_metadata",
        (Check.FAKE_TRANSFER,),
        _DECODE,
    ),
    Hook("gate", f"{_PD}.utils._apply_metadata_gate", _LENGTH, _DECODE),
    Hook("launch", f"{_SCHEDULER}.run_batch", _LEDGER),
    Hook("result", f"{_SCHEDULER}.process_batch_result", _LEDGER),
    Hook("idle", f"{_SCHEDULER}.on_idle", _LEDGER),
    Hook("stream", f"{_PARTS}.output_streamer.SchedulerOutputStreamer.stream_output", _LEDGER),
    Hook("release", f"{_CACHE}.release_kv_cache", (Check.OWNERSHIP, Check.TRIPWIRE)),
    Hook(
        "allocate",
        memory.allocating,
        _LEDGER,
        methods=(f"{_TOKENS}.alloc", *(f"{_PAGES}.alloc{s}" for s in ("", "_extend", "_decode"))),
    ),
    Hook("free", memory.freeing, _LEDGER, methods=_FREES),
    Hook("clear", memory.clearing, _LEDGER, methods=(f"{_TOKENS}.clear", f"{_PAGES}.clear")),
    Hook(
        "cache",
        memory.caching,
        _LEDGER,
        methods=(f"{_TREE}.checkpoint", f"{_TREE}.cache_unfinished_req"),
    ),
    # What a forward pass gets, and gives
    Hook("run_worker", input_hooks.workers, _INPUTS),
    Hook(
        "run_runner",
        input_hooks.runners,
        _INPUTS,
        methods=(f"{_RUNNER}._forward_raw", f"{_RUNNER}._prepare_eager_forward_batch"),
    ),
    Hook("run_graph", input_hooks.graphs, _INPUTS, methods=(f"{_GRAPHS}.replay",)),
    Hook("run_model", input_hooks.models, _INPUTS),
    Hook("draw", input_hooks.samplers, _INPUTS),
    # Pipelines
    _newer("launch_stage", f"{_SCHEDULER}._pp_launch_batch", memory.stages),
    _newer("stage_result", f"{_SCHEDULER}._pp_prep_batch_result", memory.stages),
    _newer(
        "gate_stage",
        f"{_SCHEDULER}._pp_pd_get_decode_transferred_ids",
        memory.stages,
        _BLOCKING,
        _DECODE,
    ),
    # Cache tiers
    _newer("host_allocate", f"{_POOLS}.pool_host.base.HostKVCache.alloc", tier_hooks.host_pools),
    _newer("to_host", f"{_CONTROLLER}.write", tier_hooks.controllers),
    _newer("from_host", f"{_CONTROLLER}.load", tier_hooks.controllers),
    _newer("start_loads", f"{_CONTROLLER}.start_loading", tier_hooks.controllers),
    _newer("to_storage", f"{_CONTROLLER}._page_backup", tier_hooks.controllers),
    _newer("from_storage", f"{_CONTROLLER}._page_transfer_kv_batch", tier_hooks.controllers),
    _newer("poll_tiers", f"{_TREE}.check_hicache_events", tier_hooks.caches),
    _newer(
        "commit_loads",
        f"{_PD}.decode.DecodeTransferQueue._commit_hicache_local_restore_to_req",
        tier_hooks.loading_queues,
    ),
    _newer(
        "offload",
        f"{_PD}.decode_kvcache_offload_manager.DecodeKVCacheOffloadManager.offload_kv_cache",
        tier_hooks.offloaders,
    ),
    # State beside the pages
    Hook("free_window", state_hooks.freeing_window, _STATE, methods=_FREES),
    _newer("move_window", f"{_STORAGE}.rehome_window", state_hooks.window_storages, _STATE),
    _newer("load_window", f"{_STORAGE}.bind_window", state_hooks.window_storages, _STATE),
    _newer("allocate_state", f"{_SLOTS}._do_alloc", state_hooks.slot_allocators, _STATE),
    _newer("free_state", f"{_SLOTS}.free", state_hooks.slot_allocators, _STATE),
    _newer("clear_states", f"{_SLOTS}.clear", state_hooks.slot_allocators, _STATE),
    _newer("zero_state", f"{_STATES}.clear_slots", state_hooks.slot_pools, _STATE),
    _newer("copy_state", f"{_STATES}.copy_from", state_hooks.slot_pools, _STATE),
    Hook("unmap", f"{_MEMORY_SAVER}.pause"),
    Hook("map", f"{_MEMORY_SAVER}.resume"),
    Hook(
        "restore",
        f"{_CACHE}.restore_kv_cache",
        _LEDGER,
        since=(0, 5, 22),
        older=f"{_CACHE}.retraction_restore",
    ),
    Hook("start_restore", f"{_CACHE}.start_restore_kv_cache", _LEDGER, since=(1, 0, 1)),
    Hook(
        "engine_checksum",
        f"{_PD}.decode.SchedulerDisaggregationDecodeMixin._handle_kv_checksum_mismatch",
        since=(0, 5, 22),
    ),
    Hook("engine_canary", "sglang.srt.kv_canary.runner.violation_reporter._format_violation"),
)
HOOKS = {hook.name: hook for hook in _HOOKS}
_OF_IDS = ("open_request", "dispatch", "output", "hear_abort", "next_turn")


@functools.cache
def named_target(hook: Hook, assumed_version: str | None = None) -> str | None:
    """A release that should have the target and lacks it gets no stand-in, and so is blind."""
    from sglang import __version__

    version = assumed_version or __version__
    if not isinstance(hook.target, str):
        return None
    is_early = hook.since and releases.is_before(version, hook.since)
    if is_early or (hook.until and releases.release(version) >= hook.until):
        try:
            pkgutil.resolve_name(hook.target)
        except (AttributeError, ImportError):
            return hook.older
    return hook.target


def register(wrapper: Callable[[str], Callable[..., Any]], assumed_version: str | None) -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    for name, hook in HOOKS.items():
        if isinstance(hook.target, str):
            around = wrapper(name)
            if target := named_target(hook, assumed_version):
                HookRegistry.register(target, around, HookType.AROUND)


def attached(assumed_version: str | None) -> dict[str, bool]:
    """SGLang only logs a missing target and carries on."""
    from sglang.srt.plugins.hook_registry import HookRegistry

    wanted = {name: named_target(hook, assumed_version) for name, hook in HOOKS.items()}
    return {name: target in HookRegistry._patched for name, target in wanted.items() if target}


def follows_ids(assumed_version: str | None) -> bool:
    """An unknown release may name requests in messages that the hooks do not see."""
    from sglang import __version__

    found = attached(assumed_version)
    return releases.is_known(assumed_version or __version__) and all(map(found.get, _OF_IDS))


def wrap(owner: Any, method: str, wrapper: Callable[..., Any]) -> bool:
    """Wrap a method of one object, or of a class. Doing so again changes nothing."""
    if hasattr(vars(owner).get(method), "_kvwatch"):
        return True
    is_class = isinstance(owner, type)
    if (original := getattr(owner if is_class else type(owner), method, None)) is None:
        return False

    def of_class(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    wrapped: Any = of_class if is_class else functools.partial(wrapper, original, owner)
    # The engine asks a model's `forward` for its parameters.
    wrapped._kvwatch, wrapped.__wrapped__ = True, getattr(owner, method)
    setattr(owner, method, wrapped)
    return True
