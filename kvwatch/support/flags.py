"""Works out, from engines' command lines alone, which checks the hooks would run on them."""

import argparse
import itertools
import re
import shlex
from collections.abc import Sequence
from typing import NoReturn

from kvwatch.core.messages import InputError
from kvwatch.core.reports import ACTIVE, Check
from kvwatch.support import coverage, releases
from kvwatch.support.coverage import Coverage, Launch

MOST_CHARS = 100_000
# Each option that takes a value and decides a check, its type, and its other names.
_VALUES: dict[str, tuple[type, tuple[str, ...]]] = {
    "model_path": (str, ("--model",)),
    "tp_size": (int, ("--tensor-parallel-size",)),
    "pp_size": (int, ("--pipeline-parallel-size",)),
    "dp_size": (int, ("--data-parallel-size",)),
    "attn_dp_size": (int, ("--attention-data-parallel-size",)),
    "attn_cp_size": (int, ("--attention-context-parallel-size",)),
    "dcp_size": (int, ("--decode-context-parallel-size",)),
    "disaggregation_mode": (str, ()),
    "disaggregation_transfer_backend": (str, ()),
    "disaggregation_decode_host_receive_threshold": (float, ()),
    "speculative_algorithm": (str, ()),
    "dllm_algorithm": (str, ()),
    "hicache_storage_backend": (str, ()),
    "kv_cache_dtype": (str, ()),
    "config": (str, ()),
}
_OTHER_SWITCH_NAMES = {
    "enable_hierarchical_cache": ("--enable-hicache",),
    "enable_prefill_cp": tuple(
        f"--enable-{kind}prefill-context-parallel" for kind in ("", "nsa-", "dsa-")
    ),
}
_QUOTED_OR_COMMENT = re.compile(r"""('[^']*'|"(?:\\.|[^"\\])*"|\\.)|(?<!\S)#.*""")
# The pool comes of the model's architecture, of which the flags give only a name.
_POOLS = {
    r"deepseek.?v4": coverage.V4_POOL,
    r"deepseek.?v3\.2|glm.?5": coverage.DSA_POOL,
    r"qwen3.?next|qwen3\.5|kimi.?(k3|linear)|lfm2": coverage.RECURRENT_POOL,
    r"gpt.?oss|gemma": coverage.WINDOW_POOL,
    r"deepseek.?(v2|v3|r1)(?!.*distill)|kimi.?k2": coverage.MLA_POOL,
}
_LATENT = (coverage.MLA_POOL, coverage.DSA_POOL, coverage.V4_POOL)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"the engine's flags cannot be read: {message}")


def parse(command: str, version: str) -> Launch:
    """Flags that decide no check are passed over, as is whatever comes before the first."""
    if len(command) > MOST_CHARS:
        raise InputError(f"an engine's flags may have {MOST_CHARS:,} characters")
    parser = _Parser(add_help=False, argument_default=argparse.SUPPRESS)
    for name, (kind, others) in _VALUES.items():
        parser.add_argument(_flag(name), *others, type=kind, dest=name)
    for name in (*coverage.SWITCHES, "enable_dp_attention"):
        others = _OTHER_SWITCH_NAMES.get(name, ())
        parser.add_argument(_flag(name), *others, action="store_true", dest=name)
    try:
        words = shlex.split(re.sub(r"\\\r?\n", " ", _QUOTED_OR_COMMENT.sub(r"\1", command)))
    except ValueError as error:
        parser.error(str(error).lower())
    options = vars(parser.parse_known_args(words)[0])
    for word, model in itertools.pairwise(itertools.takewhile(lambda w: w[:2] != "--", words)):
        if word == "serve":
            options.setdefault("model_path", model)
    if options.get("disaggregation_transfer_backend") == "mooncake_tcp":
        options["disaggregation_transfer_backend"] = "mooncake"
    if "config" in options:
        raise InputError("--config hides options: give those of its file as flags")
    if "model_path" not in options:
        raise InputError("the engine's flags lack --model-path: give its whole command line")
    if (role := options.get("disaggregation_mode", "null")) not in ("null", "prefill", "decode"):
        parser.error("--disaggregation-mode must be prefill or decode")
    model = options["model_path"].lower()
    return Launch(
        role=role.replace("null", "unified"),
        release=version if releases.is_known(version) else None,
        options=options,
        pool=next(
            (pool for name, pool in _POOLS.items() if re.search(name, model)), coverage.MHA_POOL
        ),
    )


def checks(launch: Launch, others: Sequence[Launch]) -> dict[Check, str]:
    """With kvwatch's defaults. A handoff is checked only as far as both its sides allow."""
    found = Coverage(launch=launch).checks()
    if launch.role == "unified":
        return {check: state for check, state in found.items() if state != "no_handoff"}
    has_state = launch.pool not in (coverage.MHA_POOL, coverage.MLA_POOL)
    if has_state:
        found[Check.STATE_CHECKSUM] = found[Check.CHECKSUM]
    for peer in others:
        if {launch.role, peer.role} == {"prefill", "decode"}:
            for check, state in _of_pair(launch, peer).items():
                if found.get(check) == ACTIVE:
                    found[check] = state
    return found


def _of_pair(launch: Launch, peer: Launch) -> dict[Check, str]:
    theirs = Coverage(launch=peer).checks()
    checksum = state = theirs[Check.CHECKSUM]
    is_sliced = _attention_ranks(launch) != _attention_ranks(peer) and launch.pool not in _LATENT
    if checksum == ACTIVE and is_sliced and not launch.adds_parts:
        checksum = coverage.UNSUPPORTED_PARALLELISM
    is_dealt_out = launch.options.get("dcp_size", 1) != peer.options.get("dcp_size", 1)
    if state == ACTIVE and (is_sliced or is_dealt_out):
        state = coverage.UNSUPPORTED_PARALLELISM
    return {Check.CHECKSUM: checksum, Check.STATE_CHECKSUM: state}


def _attention_ranks(launch: Launch) -> int:
    size = {name: max(1, launch.options.get(name, 1)) for name in _VALUES if name.endswith("_size")}
    groups = max(size["attn_dp_size"], size["dp_size"] * launch.has("enable_dp_attention"))
    return int(size["tp_size"] // groups // size["attn_cp_size"])


def _flag(option: str) -> str:
    return "--" + option.replace("_", "-")
