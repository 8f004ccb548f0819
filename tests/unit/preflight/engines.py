"""Sound engines and their logs, for tests to spoil one thing of."""

import dataclasses

from kvwatch.core.control import Mode
from kvwatch.core.reports import Counters, EngineReport, Setup
from kvwatch.engines import hook_files
from tests.unit.samples import facts
from tests.unit.servers import ENGINE_KEY

CONTEXT = 1_048_576
SETUP = Setup(
    transport="mooncake",
    auto_truncate=False,
    kv_dtype="bfloat16",
    deferred_release=True,
    release_timeout_s=30,
    batch_pages=1000,
    transfer_timeout_s=30,
    page_bytes=5_000_000,
    engine_checksum=False,
    engine_canary=False,
)
BUSY = Counters(
    totals={"stamped_handoffs": 7},
    handoffs={"verified": 7, "fake": 3},
    checks={check: {"verified": 7} for check in ("length", "checksum", "ownership", "inputs")},
)


def report(role, pool=2_040_000, context=CONTEXT, counters=BUSY, setup=None, started=1, **changes):
    sizes = {"pool_tokens": pool, "context_length": context, "input_limit": min(pool, context) - 6}
    return EngineReport(
        facts=facts(**{"engine": f"{role}:1", "role": role, "version": "1.0.1", **sizes} | changes),
        started=started,
        sequence=1,
        mode=Mode.ENFORCE,
        disabled=False,
        hooks={},
        coverage=dict.fromkeys(["length", "checksum", "ownership", "seals", "inputs"], "active"),
        counters=counters,
        setup=dataclasses.replace(SETUP, **setup or {}),
    )


def engine(role, **changes):
    return hook_files.engine([report(role, **changes)])


def hookless(role, **changes):
    return dataclasses.replace(engine(role, **changes), reports=())


def start_up(pools=(2_040_000,), role="prefill", hour=10, **options):
    """The lines of one start, with a data-parallel rank for each pool."""
    options = {
        "served_model_name": "glm",
        "api_key": ENGINE_KEY,
        # Longer than the parts that container runtimes cut a line into.
        "padding": "x" * 20_000,
        "c128_page_size": 16,
        "page_size": 64,
        "mamba_ssm_dtype": "float32",
        "dtype": "auto",
        "kv_cache_dtype": "auto",
        "context_length": None,
        "dp_size": len(pools),
        "allow_auto_truncate": False,
        "disaggregation_mode": role,
        "disaggregation_transfer_backend": "mooncake",
    } | options
    lines = [f"[2026-08-27 {hour}:00:00] server_args={options}"]
    for rank, pool in enumerate(pools):
        stamp = f"[2026-08-27 {hour}:0{rank + 1}:00{f' DP{rank}' * (len(pools) > 1)} TP0]"
        lines += [
            f"{stamp} KV Cache is allocated. dtype: torch.bfloat16, #tokens: {pool},"
            " KV size: 57.00 GB",
            f"{stamp} max_total_num_tokens={pool}, chunked_prefill_size=8192,"
            f" max_prefill_tokens=16384, max_running_requests=64, context_len={CONTEXT},"
            " available_gpu_mem=9.10 GB",
        ]
    return [*lines, f"[2026-08-27 {hour}:30:00] The server is fired up and ready to roll!"]
