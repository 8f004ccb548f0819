"""Reads what an engine is, and how it is set up."""

import dataclasses
import os
import re
import socket
from typing import Any

import torch

from kvwatch.core.reports import (
    BATCH_BOUND,
    DEFERRED_RELEASE,
    LEAST_TRANSFER_TIMEOUT_S,
    RELEASE_TIMEOUT,
    TRANSFER_TIMEOUT,
    EngineFacts,
    Setup,
)
from kvwatch.engine_hooks.sglang import memory, state_hooks
from kvwatch.engine_hooks.sglang.transports import kv_manager
from kvwatch.support.coverage import Launch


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
        pid=os.getpid(),
        gpu=gpu_uuid(scheduler),
    )


def gpu_uuid(scheduler: Any) -> str | None:
    """None on a CPU, and wherever it cannot be read: nothing but the GPU's health depends on it."""
    try:
        device = scheduler.req_to_token_pool.req_to_token.device
        if device.type != "cuda":
            return None
        return f"GPU-{str(torch.cuda.get_device_properties(device).uuid).removeprefix('GPU-')}"
    except Exception:
        return None


def read_options() -> dict[str, Any]:
    """It holds API keys."""
    from sglang.srt.runtime_context import get_context

    return dict(get_context().resolved_server_args_dict())


def read_launch(scheduler: Any, role: str, release: str | None) -> Launch:
    if release is None:  # nothing more can be read safely
        return Launch(role=role, release=None, options={})
    launch = Launch(
        role=role,
        release=release,
        options=read_options(),
        pool=memory.pool_class(scheduler),
        cache=type(scheduler.tree_cache).__name__,
        is_decoder=scheduler.is_generation and not scheduler.model_config.is_encoder_decoder,
    )
    has_plain_state = not launch.is_old and state_hooks.is_plain(scheduler)
    return dataclasses.replace(launch, has_plain_state=has_plain_state)


def attention_groups(scheduler: Any) -> list[Any]:
    """The CPU groups of the ranks that run the same requests in the same steps."""
    return _cpu_groups(scheduler.attn_tp_group, scheduler.attn_cp_group)


def stage_groups(scheduler: Any) -> list[Any]:
    return _cpu_groups(scheduler.pp_group)


def _cpu_groups(*groups: Any) -> list[Any]:
    return [group.cpu_group for group in groups if group.world_size > 1]


def read_setup(scheduler: Any, hands_over: bool) -> Setup:
    from sglang.srt.environ import envs

    options = read_options()
    dtype = str(scheduler.token_to_kv_pool_allocator.get_kvcache().dtype)
    bound = getattr(envs, BATCH_BOUND, None)  # from 0.5.20
    timeout = re.match(r"\s*\d+", os.environ.get(TRANSFER_TIMEOUT, "30"))
    return Setup(
        transport=scheduler.transfer_backend.value if hands_over else None,
        auto_truncate=bool(options["allow_auto_truncate"]),
        kv_dtype=dtype.removeprefix("torch."),
        kv_dtype_follows=str(options["dtype"]) if options["kv_cache_dtype"] == "auto" else None,
        deferred_release=bool(getattr(envs, DEFERRED_RELEASE).get()),
        release_timeout_s=float(getattr(envs, RELEASE_TIMEOUT).get()),
        batch_pages=int(bound.get()) if bound is not None else 0,
        transfer_timeout_s=max(LEAST_TRANSFER_TIMEOUT_S, float(timeout[0]) if timeout else 0),
        page_bytes=int(sum(kv_manager(scheduler).kv_args.kv_item_lens)) if hands_over else None,
        engine_checksum=bool(options.get("disaggregation_enable_kv_checksum")),
        engine_canary=options["kv_canary"] != "none",
    )
