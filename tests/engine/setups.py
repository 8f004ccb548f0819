"""The labs that the real-engine tests run on."""

from dataclasses import replace

from kvwatch.core.reports import BATCH_BOUND, DEFERRED_RELEASE, RELEASE_TIMEOUT
from kvwatch.lab.cluster import LabSpec
from kvwatch.lab.models import Model
from kvwatch.lab.ranks import Ranks
from kvwatch.lab.speculation import Speculation
from kvwatch.lab.tiers import Tier

_SHORT_POOL = LabSpec(
    folder_per_role=True,
    saves_cpu=True,
    engine_args=("--chunked-prefill-size=256", "--log-requests"),
    # These tests fail many requests in a row, and the breaker would then stay open for a minute.
    router_args=("--disable-circuit-breaker",),
    # The whole pool in each sweep.
    engine_env={"KVWATCH_SWEEP_PAGES": "80", "KVWATCH_TENANT": "field:user"},
)
_PAGED = replace(
    _SHORT_POOL,
    sglang="1.0.1",
    model=Model.SHALLOW,
    prefill_pool=2560,
    page_size=16,
    engine_env={BATCH_BOUND: "256", DEFERRED_RELEASE: "1", RELEASE_TIMEOUT: "3"},
    decode_args=("--disaggregation-decode-enable-radix-cache",),
)
_SINGLE = replace(
    _PAGED,
    single_node=True,
    saves_cpu=False,
    engine_args=("--chunked-prefill-size=256", "--enable-mixed-chunk"),
    engine_env={"KVWATCH_SCRUB": "on"},
)
_PLAIN = replace(_PAGED, decode_args=())
# Two prompts push a third off the device.
_TIERED = replace(
    _PLAIN, prefill_pool=768, decode_pool=768, decode_args=("--num-reserved-decode-tokens=16",)
)
_SPLIT = replace(_PLAIN, model=Model.TINY_QWEN)
SETUPS = {
    "0.5.19": _SHORT_POOL,
    # With a prefix cache on decode, 0.5.20 crashes on a retraction, with or without hooks.
    "0.5.20": replace(_PAGED, sglang="0.5.20", decode_args=()),
    "0.5.22": replace(_PAGED, sglang="0.5.22", decode_args=()),
    "0.5.23": replace(_PAGED, sglang="0.5.23", checksum="full"),
    "1.0.1": _PAGED,
    "single": _SINGLE,
    "single-0.5.19": replace(_PLAIN, sglang="0.5.19", single_node=True, engine_env={}),
    "tp3": replace(_SHORT_POOL, ranks=Ranks(tp=3), saves_cpu=False, model=Model.SHALLOW),
    "mla-nixl": replace(_PAGED, model=Model.TINY_MLA, transport="nixl"),
    "eagle": replace(_PAGED, speculation=Speculation.EAGLE, decode_args=()),
    "eagle-on-decode": replace(_PAGED, speculation=Speculation.EAGLE_ON_DECODE, decode_args=()),
    "standalone": replace(_SINGLE, speculation=Speculation.STANDALONE, page_size=1, saves_cpu=True),
    "eagle3": replace(_SPLIT, speculation=Speculation.EAGLE3),
    "mtp": replace(_PLAIN, model=Model.TINY_MTP, speculation=Speculation.MTP),
    "ngram": replace(_SPLIT, speculation=Speculation.NGRAM, page_size=1, single_node=True),
    "host": replace(_TIERED, tiers=(Tier.HOST,)),
    "host-single": replace(
        _TIERED,
        tiers=(Tier.HOST,),
        single_node=True,
        engine_args=(*_SINGLE.engine_args, "--hicache-write-policy=write_back"),
        engine_env=_SINGLE.engine_env,
    ),
    "file": replace(_TIERED, tiers=(Tier.HOST, Tier.FILE)),
    "mooncake-store": replace(_TIERED, tiers=(Tier.HOST, Tier.MOONCAKE), single_node=True),
    "offload": replace(_TIERED, tiers=(Tier.HOST, Tier.FILE, Tier.OFFLOAD)),
    "host-receive": replace(_TIERED, tiers=(Tier.HOST_RECEIVE,), decode_pool=2560),
    "window": replace(_PLAIN, model=Model.TINY_WINDOW),
    "window-host": replace(_TIERED, model=Model.TINY_WINDOW, tiers=(Tier.HOST,), single_node=True),
    "recurrent": replace(_PLAIN, model=Model.TINY_RECURRENT, page_size=1),
    "recurrent-single": replace(_PLAIN, model=Model.TINY_RECURRENT, page_size=1, single_node=True),
    "dsa": replace(_PLAIN, model=Model.TINY_DSA, page_size=64),
    "dp2": replace(_SPLIT, ranks=Ranks(dp=2)),
    "pp2": replace(_SPLIT, ranks=Ranks(pp=2)),
    "pp2-to-1": replace(_SPLIT, ranks=Ranks(pp=2), decode_ranks=Ranks()),
    "pp2-single": replace(_SPLIT, ranks=Ranks(pp=2), single_node=True),
    "cp2-to-1": replace(
        _SPLIT,
        ranks=Ranks(cp=2),
        decode_ranks=Ranks(),
        engine_env=_SPLIT.engine_env | {"SGLANG_DISAGGREGATION_ALL_CP_RANKS_TRANSFER": "1"},
    ),
    "tp2-to-1": replace(_SPLIT, ranks=Ranks(tp=2), decode_ranks=Ranks()),
    "tp1-to-2": replace(_SPLIT, decode_ranks=Ranks(tp=2), transport="nixl"),
    # The version is claimed as SGLang is imported, which a forked engine is too late for.
    "unknown": replace(_PLAIN, claimed_version="1.1.0.dev7", saves_cpu=False),
}
# Every other setup installs its hooks and agents from a built wheel.
FROM_GIT = "1.0.1"

IN_CI = ("0.5.19", "1.0.1", "single")
SHORT_POOL = ("0.5.19", "tp3")
PAGED = tuple(name for name, spec in SETUPS.items() if name == spec.sglang and spec.page_size > 1)
VERSIONS = ("0.5.19", *PAGED)
SINGLE, OLD_SINGLE = ("single",), ("single-0.5.19",)
EAGLE = ("eagle", "eagle-on-decode")
SPECULATIVE = (*EAGLE, "eagle3", "mtp", "standalone", "ngram")
HOST = ("host", "host-single", "window-host")
STORAGE = ("file", "mooncake-store", "offload")
TIERED = (*HOST, *STORAGE, "host-receive")
STATE = ("window", "recurrent", "recurrent-single")
# Each rank sends a part of the handoff.
IN_PARTS = ("pp2", "pp2-to-1", "cp2-to-1", "tp2-to-1", "tp1-to-2")
PARALLEL = (*IN_PARTS, "pp2-single", "dp2")
DISAGGREGATED = (*VERSIONS, "tp3", "mla-nixl")
