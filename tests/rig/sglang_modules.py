"""The two of SGLang's classes that the ledger makes objects of, for `sys.modules`."""

from types import SimpleNamespace

SGLANG_MODULES = {
    "sglang.srt.mem_cache.base_prefix_cache": SimpleNamespace(EvictParams=dict),
    "sglang.srt.managers.schedule_batch": SimpleNamespace(FINISH_ABORT=lambda *why: why),
}
