"""Lets stock SGLang wheels run without a GPU. Nothing here touches scheduling or allocation."""

import importlib.util
import multiprocessing
import os
import time
from typing import Any

from sglang.srt.platforms.cpu import CpuSRTPlatform
from sglang.srt.platforms.device_mixin import PlatformEnum
from sglang.srt.plugins.hook_registry import HookRegistry, HookType


class LabPlatform(CpuSRTPlatform):  # type: ignore[misc]
    """The in-tree CPU platform needs kernels that are not published; this one uses plain torch."""

    _enum = PlatformEnum.OOT

    def get_dispatch_key_name(self) -> str:
        return "native"

    def get_default_attention_backend(self) -> str:
        return "torch_native"

    def get_mha_kv_pool_cls(self) -> Any:
        from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool

        return MHATokenToKVPool

    def get_mla_kv_pool_cls(self) -> Any:
        from sglang.srt.mem_cache.memory_pool import MLATokenToKVPool

        return MLATokenToKVPool

    def get_paged_allocator_cls(self) -> Any:
        from sglang.srt.mem_cache.allocator.paged import PagedTokenToKVPoolAllocator

        return PagedTokenToKVPoolAllocator

    def supports_speculative_algorithm(self, _algorithm: str) -> bool:
        return "KVWATCH_LAB_SPECULATES" in os.environ


def avoid_cuda_paths() -> None:
    from sglang.srt.disaggregation.mooncake.conn import MooncakeKVSender

    # Host tensor indices are fenced by a CUDA event.
    MooncakeKVSender.supports_host_tensor_indices = False
    HookRegistry.register(
        "sglang.srt.distributed.parallel_state.GroupCoordinator.__init__",
        _gloo_only,
        HookType.BEFORE,
    )
    HookRegistry.register(
        "sglang.srt.models.deepseek_common.attention_backend_handler"
        ".AttentionBackendRegistry.get_handler",
        _absorbed_mla,
        HookType.REPLACE,
    )
    if importlib.util.find_spec("nixl"):
        HookRegistry.register("nixl._api.nixl_agent.__init__", _no_vram, HookType.AFTER)


def _absorbed_mla(*_: Any) -> Any:
    """Plain torch attends over the latent pool only in this form."""
    from sglang.srt.models.deepseek_common.attention_forward_methods import AttnForwardMethod

    return lambda _attention, _batch: AttnForwardMethod.MLA


def _no_vram(_result: None, agent: Any, *_: Any, **__: Any) -> None:
    """SGLang registers its pool as video memory, wherever it is."""
    agent.nixl_mems["VRAM"] = agent.nixl_mems["DRAM"]


def _gloo_only(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
    return args, {**kwargs, "use_pynccl": False, "use_custom_allreduce": False}


def save_processor_time() -> None:
    """A lab with several engines has too little."""
    if os.environ.get("KVWATCH_LAB_SAVES_CPU"):
        configure = "sglang.srt.entrypoints.engine._set_envs_and_config"
        HookRegistry.register(configure, _fork, HookType.AFTER)
        on_idle = "sglang.srt.managers.scheduler.Scheduler.on_idle"
        HookRegistry.register(on_idle, _pause, HookType.AFTER)


def _fork(*_: Any, **__: Any) -> None:
    """Only a GPU makes spawning necessary, and each spawned process imports SGLang again."""
    multiprocessing.set_start_method("fork", force=True)


def _pause(*_: Any, **__: Any) -> None:
    """A scheduler that waits for its peer would spin, and take a core from that peer."""
    time.sleep(0.02 if "KVWATCH_LAB_GATHERS" in os.environ else 0.002)
