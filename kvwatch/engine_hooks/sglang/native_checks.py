"""Passes on what SGLang's own checksum and canary find, which it only logs."""

from dataclasses import dataclass
from typing import Any

from kvwatch.core.findings import Kind
from kvwatch.core.messages import printable
from kvwatch.core.reports import FAILED, Check
from kvwatch.engine_hooks.runtime.reporter import Reporter
from kvwatch.engine_hooks.sglang.record import record_of
from kvwatch.support import releases

_CANARY_REPEAT_S = 60.0


@dataclass(eq=False)
class NativeCheckHooks:
    reporter: Reporter
    assumed_version: str | None

    def before_engine_checksum(self, _scheduler: Any, req: Any, *_: Any, **__: Any) -> None:
        reporter, record = self.reporter, record_of(req)
        reporter.count_checks({Check.ENGINE_CHECKSUM: FAILED})
        version = self.assumed_version or (reporter.facts.version if reporter.facts else "")
        # 0.5.22 also compares after a retraction and across unequal ranks, where they must differ.
        is_reliable = releases.is_known(version) and not releases.is_before(version, (0, 5, 23))
        if not is_reliable or record.has_bad_handoff or (record.prompt and record.prompt.shared_id):
            return
        reporter.report(
            Kind.CHECKSUM_MISMATCH,
            "SGLang's own checksum of the handoff failed",
            request_id=printable(req.rid),
            prompt_key=reporter.prompt_key(record.prompt.crc if record.prompt else req.rid),
            blocked=True,
        )

    def before_engine_canary(self, *_: Any, **__: Any) -> None:
        """Its message holds token ids, and names no request."""
        self.reporter.count_checks({Check.ENGINE_CANARY: FAILED})
        if self.reporter.is_due(topic := Check.ENGINE_CANARY.value, _CANARY_REPEAT_S):
            detail = "SGLang's --kv-canary found a slot that does not hold what was written to it"
            self.reporter.report(Kind.CHECKSUM_MISMATCH, detail, prompt_key=topic)
