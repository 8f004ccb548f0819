"""Every class that handles one of SGLang's hooks."""

from kvwatch.engine_hooks.sglang.admission_hooks import AdmissionHooks
from kvwatch.engine_hooks.sglang.decode_hooks import DecodeHooks
from kvwatch.engine_hooks.sglang.front_ends import FrontEndHooks
from kvwatch.engine_hooks.sglang.id_hooks import AliasHooks, IdHooks
from kvwatch.engine_hooks.sglang.input_hooks import InputHooks
from kvwatch.engine_hooks.sglang.ledger_hooks import LedgerHooks, StageHooks, VoteHooks
from kvwatch.engine_hooks.sglang.native_checks import NativeCheckHooks
from kvwatch.engine_hooks.sglang.prefill_hooks import PrefillHooks
from kvwatch.engine_hooks.sglang.rank import Rank
from kvwatch.engine_hooks.sglang.request_hooks import CacheKeyHooks, PromptHooks, TripwireHooks
from kvwatch.engine_hooks.sglang.state_hooks import RecurrentHooks, WindowHooks
from kvwatch.engine_hooks.sglang.tier_hooks import TierHooks, TierVoteHooks

PARTS = (
    AdmissionHooks,
    AliasHooks,
    CacheKeyHooks,
    DecodeHooks,
    IdHooks,
    InputHooks,
    FrontEndHooks,
    LedgerHooks,
    VoteHooks,
    NativeCheckHooks,
    PrefillHooks,
    Rank,
    PromptHooks,
    TripwireHooks,
)
# Only some engines have these.
OPTIONAL_PARTS = (StageHooks, TierHooks, TierVoteHooks, WindowHooks, RecurrentHooks)
