"""An engine inside the caller's process, for a program that must choose its steps."""

from typing import Any


def engine(model: str, **options: Any) -> Any:
    from vllm import LLM

    usual = {
        "skip_tokenizer_init": True,
        "load_format": "dummy",
        "dtype": "float32",
        "enforce_eager": True,
        "block_size": 32,
        "kv_cache_memory_bytes": 50_000_000,
        "compilation_config": {"custom_ops": ["none"]},
        "kernel_config": {"enable_jit_warmup": False},
    }
    return LLM(model, **usual | options)


def idle_core(llm_engine: Any) -> Any:
    """With no step in flight, as the hooks expect to find it."""
    core = llm_engine.engine_core.engine_core
    while core.batch_queue or core.scheduler.has_requests():
        core.step_fn()
    return core
