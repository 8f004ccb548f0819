"""The labs that the real-engine tests run on."""

from dataclasses import replace

from kvwatch.core.reports import BATCH_BOUND, DEFERRED_RELEASE, RELEASE_TIMEOUT
from kvwatch.lab.cluster import LabSpec
from kvwatch.lab.models import Model
from kvwatch.lab.speculation import Speculation

_SHORT_POOL = LabSpec(
    folder_per_role=True,
    saves_cpu=True,
    engine_args=("--chunked-prefill-size=256", "--log-requests"),
    # These tests fail many requests in a row, and the breaker would then stay open for a minute.
    router_args=("--disable-circuit-breaker",),
    # The whole pool in each sweep.
    engine_env={"KVWATCH_SWEEP_PAGES": "80"},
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
SETUPS = {
    "0.5.19": _SHORT_POOL,
    # With a prefix cache on decode, 0.5.20 crashes on a retraction, with or without hooks.
    "0.5.20": replace(_PAGED, sglang="0.5.20", decode_args=()),
    "0.5.22": replace(_PAGED, sglang="0.5.22", decode_args=()),
    "0.5.23": replace(_PAGED, sglang="0.5.23", checksum="full"),
    "1.0.1": _PAGED,
    "single": _SINGLE,
    "tp3": replace(_SHORT_POOL, tp_size=3, saves_cpu=False, model=Model.SHALLOW),
    "mla-nixl": replace(_PAGED, model=Model.TINY_MLA, transport="nixl"),
    "eagle": replace(_PAGED, speculation=Speculation.EAGLE, decode_args=()),
    "eagle-on-decode": replace(_PAGED, speculation=Speculation.EAGLE_ON_DECODE, decode_args=()),
    "standalone": replace(_SINGLE, speculation=Speculation.STANDALONE, page_size=1, saves_cpu=True),
}
# Every other setup installs its hooks and agents from a built wheel.
FROM_GIT = "1.0.1"

IN_CI = ("0.5.19", "1.0.1", "single")
SHORT_POOL = ("0.5.19", "tp3")
PAGED = tuple(name for name, spec in SETUPS.items() if name == spec.sglang and spec.page_size > 1)
VERSIONS = ("0.5.19", *PAGED)
SINGLE = ("single",)
EAGLE = ("eagle", "eagle-on-decode")
SPECULATIVE = (*EAGLE, "standalone")
DISAGGREGATED = (*VERSIONS, "tp3", "mla-nixl")
