"""Lets stock SGLang wheels run without a GPU. Nothing here touches scheduling or allocation."""

from typing import Any

from sglang.srt.platforms.cpu import CpuSRTPlatform
from sglang.srt.platforms.device_mixin import PlatformEnum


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

    def get_paged_allocator_cls(self) -> Any:
        from sglang.srt.mem_cache.allocator.paged import PagedTokenToKVPoolAllocator

        return PagedTokenToKVPoolAllocator


def avoid_cuda_paths() -> None:
    from sglang.srt.disaggregation.mooncake.conn import MooncakeKVSender
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    # Host tensor indices are fenced by a CUDA event.
    MooncakeKVSender.supports_host_tensor_indices = False
    HookRegistry.register(
        "sglang.srt.distributed.parallel_state.GroupCoordinator.__init__",
        _gloo_only,
        HookType.BEFORE,
    )


def _gloo_only(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
    return args, {**kwargs, "use_pynccl": False, "use_custom_allreduce": False}
