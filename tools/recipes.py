"""SGLang's published prefill/decode recipes, and the manual's table of what each would get.

Each has the flags of its recipe that bear on the KV cache.
"""

from kvwatch.core.reports import ACTIVE, Check
from kvwatch.support import flags, releases

_MTP = "--speculative-algorithm EAGLE"
_FP8, _NIXL = "--kv-cache-dtype fp8_e4m3", "--disaggregation-transfer-backend nixl"


def _dp(size: int) -> str:
    return f"--tp {size} --dp {size} --enable-dp-attention"


# Title -> the model, prefill's flags and decode's.
RECIPES = {
    "GLM-5.2, low latency: MTP, fp8": ("GLM-5.2-FP8", *[f"--tp 8 {_MTP} {_FP8}"] * 2),
    "GLM-5.2, high throughput: DP attention": ("GLM-5.2-FP8", _dp(8), _dp(8)),
    "GLM-5.2, TP 2 to DP 2 with MTP": ("GLM-5.2-NVFP4", "--tp 2", f"{_dp(2)} {_MTP}"),
    "DeepSeek-V3.2, DP attention": ("DeepSeek-V3.2", _dp(8), _dp(8)),
    "DeepSeek-V3.2, long context: PP 2 and CP 8": (
        "DeepSeek-V3.2",
        "--tp 8 --pp-size 2 --attn-cp-size 8 --enable-prefill-cp --tokenizer-worker-num 8",
        _dp(8),
    ),
    "DeepSeek-V4: DP attention, MTP": ("DeepSeek-V4-Flash", *[f"{_dp(4)} {_MTP}"] * 2),
    "Kimi-K3: PP 16 to DCP 8, DSPARK, NIXL": (
        "Kimi-K3",
        f"--pp-size 16 {_NIXL}",
        f"--tp 8 --dcp-size 8 --speculative-algorithm DSPARK {_NIXL}",
    ),
    "Qwen3-Next, TP 2 to DP 2": ("Qwen3-Next-80B-A3B-Instruct", "--tp 2", _dp(2)),
    "gpt-oss, DP 2": ("gpt-oss-120b", _dp(2), _dp(2)),
}
COLUMNS = {
    "Length": Check.LENGTH,
    "Checksum": Check.CHECKSUM,
    "Ledger": Check.OWNERSHIP,
    "Seals": Check.SEALS,
    "Inputs": Check.INPUTS,
    "State's checksum": Check.STATE_CHECKSUM,
    "State's ledger": Check.STATE_OWNERSHIP,
}


def coverage(title: str, version: str = releases.NEWEST) -> dict[Check, str]:
    """Each check as it is on the role where it is worse."""
    model, *own = RECIPES[title]
    launches = [
        flags.parse(f"--model-path {model} --disaggregation-mode {role} {more}", version)
        for role, more in zip(("prefill", "decode"), own, strict=True)
    ]
    prefill, decode = (flags.checks(launch, launches) for launch in launches)
    return decode | {check: state for check, state in prefill.items() if state != ACTIVE}


def table() -> str:
    def cell(state: str | None) -> str:
        return "" if state is None else "yes" if state == ACTIVE else f"`{state}`"

    rows = [[title, *(cell(coverage(title).get(c)) for c in COLUMNS.values())] for title in RECIPES]
    lines = [f"| {' | '.join(row)} |" for row in (["Recipe", *COLUMNS], *rows)]
    return "\n".join([lines[0], "|---" * (1 + len(COLUMNS)) + "|", *lines[1:]]) + "\n"
