"""Reads the launch options out of SGLang's `server_args=` line, a printed dict or dataclass."""

import re
from dataclasses import dataclass
from typing import Any

# The line holds API keys too, so only these are kept.
_KEPT = re.compile(
    r"disaggregation_(?:mode|transfer_backend|enable_kv_checksum)|served_model_name|model_path"
    r"|page_size|context_length|(?:kv_cache_)?dtype|allow_auto_truncate|kv_canary"
    r"|(?:attn_)?dp_size|dcp_size|enable_dp_attention|tokenizer_worker_num"
    r"|host|port|base_gpu_id|nnodes|node_rank|dist_init_addr|random_seed"
)
_TEXT = r"""'(?:[^'\\]|\\.)*(?:'|\\?$)|"(?:[^"\\]|\\.)*(?:"|\\?$)"""
_TOKEN = re.compile(
    r"""(?:['"](?P<key>\w+)['"]: ?|(?<=[( ])(?P<argument>\w+)=)"""
    rf"(?:(?P<value>{_TEXT}|\w+)(?=[,)}}]))?|{_TEXT}|(?P<open>[(\[{{])|(?P<close>[)\]}}])"
)
_CONSTANTS = {"True": True, "False": False, "true": True, "false": False}


@dataclass(frozen=True)
class LoggedOptions:
    values: dict[str, Any]
    # What follows the closing bracket. None if the text ends before it.
    rest: str | None


def parse(text: str) -> LoggedOptions:
    """`text` follows `server_args=`. What is nested in an option, or quoted, is no option."""
    values: dict[str, Any] = {}
    depth = 0
    for token in _TOKEN.finditer(text):
        if token["open"]:
            depth += 1
        elif token["close"]:
            depth -= 1
            if depth <= 0:
                return LoggedOptions(values, text[token.end() :])
        elif depth == 1 and token["value"]:
            name = token["key"] or token["argument"]
            if _KEPT.fullmatch(name):
                values.setdefault(name, _value(token["value"]))
    return LoggedOptions(values, None)


def _value(written: str) -> Any:
    if written[0] in "'\"":
        return written[1:-1]
    return int(written) if re.fullmatch("[0-9]{1,15}", written) else _CONSTANTS.get(written)
