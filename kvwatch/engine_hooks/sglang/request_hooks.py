"""The hooks on a request's prompt as it comes, and on its output as it ends."""

from dataclasses import dataclass
from typing import Any

from kvwatch.detectors.handoff.prompts import PromptRegistry
from kvwatch.detectors.tripwire import Tripwire
from kvwatch.engine_hooks.runtime.control_watcher import ControlWatcher
from kvwatch.engine_hooks.sglang.record import record_of


class PromptHooks:
    def __init__(self) -> None:
        self._prompts = PromptRegistry()

    def after_arrive(self, _result: Any, req: Any, *_: Any, **__: Any) -> None:
        if req.bootstrap_room is not None:
            record_of(req).prompt = self._prompts.register(req.bootstrap_room, req.origin_input_ids)

    def before_reject(self, req: Any, *_: Any, **__: Any) -> None:
        if prompt := record_of(req).prompt:
            has_media = getattr(req, "multimodal_inputs", None) is not None
            prompt.rejecting(len(req.origin_input_ids), has_media=has_media)


@dataclass(eq=False)
class TripwireHooks:
    tripwire: Tripwire
    watcher: ControlWatcher

    def before_release(self, req: Any, *_: Any, **__: Any) -> None:
        if req.finished():  # or it is retracted, and will be back
            key, since = self.watcher.key, self.watcher.serving_since
            self.tripwire.check(req.rid, req.origin_input_ids, req.output_ids, key, since)
