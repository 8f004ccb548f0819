"""Which of the engine's functions are wrapped, and the wrapping itself."""

import functools
import pkgutil
import re
from collections.abc import Callable
from typing import Any

# Releases whose source the hooks were checked against, as inclusive ranges.
_KNOWN_VERSIONS = (((0, 5, 19), (0, 5, 23)), ((1, 0, 0), (1, 0, 1)))
_SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"
_REQ = "sglang.srt.managers.schedule_batch.Req"
_CACHE = "sglang.srt.mem_cache.common"
_HTTP = "sglang.srt.entrypoints.http_server"
_MEMORY_SAVER = "sglang.srt.utils.torch_memory_saver_adapter._TorchMemorySaverAdapterReal"
_PD = "sglang.srt.disaggregation"
# Hook name -> what it wraps.
TARGETS = {
    "start": f"{_SCHEDULER}.init_disaggregation",
    "ready": f"{_SCHEDULER}.get_init_info",
    "shutdown": f"{_SCHEDULER}.handle_shutdown",
    "describe": f"{_SCHEDULER}.get_internal_state",
    "sigterm": "sglang.srt.managers.tokenizer_manager.SignalHandler.sigterm_handler",
    "http": f"{_HTTP}.set_global_state",
    "workers": "sglang.srt.managers.multi_tokenizer_mixin.write_data_for_multi_tokenizer",
    "warm_up": f"{_HTTP}._wait_and_warmup",
    "stock_warm_up": f"{_HTTP}._execute_server_warmup",
    "named_warm_ups": "sglang.srt.entrypoints.warmup.execute_warmups",
    "rust": f"{_SCHEDULER}.maybe_init_rust_server",
    "grpc": "sglang.srt.entrypoints.grpc_server.serve_grpc",
    "kill": "sglang.srt.utils.kill_process_tree",
    "pull": "sglang.srt.managers.scheduler_components.request_receiver"
    ".SchedulerRequestReceiver._pull_raw_reqs",
    "abort": f"{_SCHEDULER}.abort_request",
    "send_abort": f"{_SCHEDULER}.send_abort_output",
    "admit": f"{_SCHEDULER}._add_request_to_queue",
    "arrive": f"{_REQ}.__init__",
    "reject": f"{_REQ}.set_finish_with_abort",
    "create_sender": f"{_PD}.prefill.PrefillBootstrapQueue.create_sender",
    "prepare_chunk": f"{_PD}.common.conn.CommonKVSender._prepare_send_indices",
    # A chunk is made on the scheduler's thread, but may be held and then queued by another.
    "queue_chunk": f"{_PD}.common.utils.TransferKVChunk.__init__",
    "take_chunk": f"{_PD}.common.utils.FastQueue.get",
    "reserve": f"{_PD}.decode.DecodePreallocQueue._pre_alloc",
    "offer_fake": f"{_PD}.fake.conn.FakeKVReceiver.send_metadata",
    "gate": f"{_PD}.utils._apply_metadata_gate",
    "launch": f"{_SCHEDULER}.run_batch",
    "result": f"{_SCHEDULER}.process_batch_result",
    "idle": f"{_SCHEDULER}.on_idle",
    "stream": "sglang.srt.managers.scheduler_components.output_streamer"
    ".SchedulerOutputStreamer.stream_output",
    "release": f"{_CACHE}.release_kv_cache",
    "unmap": f"{_MEMORY_SAVER}.pause",
    "map": f"{_MEMORY_SAVER}.resume",
    "restore": f"{_CACHE}.restore_kv_cache",
    "start_restore": f"{_CACHE}.start_restore_kv_cache",
    "engine_checksum": f"{_PD}.decode.SchedulerDisaggregationDecodeMixin"
    "._handle_kv_checksum_mismatch",
    "engine_canary": "sglang.srt.kv_canary.runner.violation_reporter._format_violation",
}
# The first release that is known to have a target, and what older ones have in its place, if any.
_NEW_IN = {
    "restore": ((0, 5, 22), f"{_CACHE}.retraction_restore"),
    "start_restore": ((1, 0, 1), None),
    "engine_checksum": ((0, 5, 22), None),
    "send_abort": (
        (0, 5, 23),
        "sglang.srt.managers.scheduler_components.output_sender.SenderWrapper.send_output",
    ),
}
# The first release that is known to be without a target.
_GONE_IN = {"grpc": (1, 0, 0)}
# These wrap the methods of objects that exist only once the engine is built.
LATE = ("send_pages", "send_row", "offer", "allocate", "free", "clear", "cache")


@functools.cache
def _target(hook: str, assumed_version: str | None = None) -> str | None:
    """A release that should have the target and lacks it gets no stand-in, and so is blind."""
    from sglang import __version__

    version, stand_in = assumed_version or __version__, None
    if hook in _NEW_IN:
        may_lack, stand_in = _is_before(version, _NEW_IN[hook][0]), _NEW_IN[hook][1]
    else:
        may_lack = hook in _GONE_IN and _release(version) >= _GONE_IN[hook]
    if may_lack:
        try:
            pkgutil.resolve_name(TARGETS[hook])
        except (AttributeError, ImportError):
            return stand_in
    return TARGETS[hook]


def register(hook: str, wrapper: Callable[..., Any], assumed_version: str | None) -> None:
    """`wrapper` is called with the original function, then its arguments."""
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    if target := _target(hook, assumed_version):
        HookRegistry.register(target, wrapper, HookType.AROUND)


def attached(assumed_version: str | None) -> dict[str, bool]:
    """SGLang only logs a missing target and carries on."""
    from sglang.srt.plugins.hook_registry import HookRegistry

    wanted = {hook: _target(hook, assumed_version) for hook in TARGETS}
    return {hook: target in HookRegistry._patched for hook, target in wanted.items() if target}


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
    wrapped._kvwatch = True
    setattr(owner, method, wrapped)
    return True


def _release(version: str) -> tuple[int, ...]:
    match = re.match(r"v?(\d{1,9})\.(\d{1,9})\.(\d{1,9})", version)
    return tuple(map(int, match.groups())) if match else ()


def _is_before(version: str, release: tuple[int, ...]) -> bool:
    """A build of 0.5.22 with commits of its own calls itself 0.5.23.devN."""
    is_early = re.match(r"v?\d+\.\d+\.\d+[._-]?(dev|a|b|rc)", version) is not None
    return _release(version) < release or (_release(version) == release and is_early)


def is_known(version: str) -> bool:
    return any(oldest <= _release(version) <= newest for oldest, newest in _KNOWN_VERSIONS)


def has_reliable_checksum(version: str) -> bool:
    """0.5.22 also compares after a retraction and across unequal ranks, where they must differ."""
    return is_known(version) and not _is_before(version, (0, 5, 23))
