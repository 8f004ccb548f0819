"""The ledger's hooks: a `before_` or `after_` method for each engine function that it watches."""

from typing import Any

from kvwatch.core.reports import Check
from kvwatch.engine_hooks.compat import paging
from kvwatch.engine_hooks.ledger import holders
from kvwatch.engine_hooks.ledger.warden import Warden
from kvwatch.engine_hooks.reporter import Reporter

HOOK_ERROR = "hook_error"


def _computes(batch: Any) -> bool:
    """A prebuilt batch computes nothing, and to count it as a write would hide the very leak."""
    mode = batch.forward_mode
    return bool(mode.is_decode() or mode.is_extend())


class LedgerHooks:
    """Parameters keep SGLang's names, because the engine passes some of them by keyword."""

    def __init__(self, reporter: Reporter) -> None:
        # The warden while its books can be trusted.
        self.warden: Warden | None = None
        # It goes on voting after an error, or the other ranks would wait for it.
        self._voter: Warden | None = None
        self._reporter = reporter

    def use(self, warden: Warden | None) -> None:
        self.warden = self._voter = warden

    def failed(self) -> None:
        """An entry may now be missing from the books, so nothing more is concluded from them."""
        if self.warden:
            self.warden.broken, self.warden = True, None
            coverage = self._reporter.coverage
            lost = (Check.OWNERSHIP.value, Check.SEALS.value, Check.SCRUB.value)
            self._reporter.coverage = coverage | {c: HOOK_ERROR for c in lost if c in coverage}

    def after_arrive(self, _result: Any, req: Any, *_: Any, **given: Any) -> None:
        if self.warden:
            holders.note_identity(req, given)

    # The allocator and the prefix cache

    def after_allocate(self, slots: Any, *_: Any, **__: Any) -> None:
        if self.warden and slots is not None:
            self.warden.books.allocated(slots)

    def before_free(self, allocator: Any, *page_ids: Any, **named: Any) -> None:
        if self.warden and paging.really_frees(allocator):
            self.warden.freed([*page_ids, *named.values()])

    def after_clear(self, _result: Any, allocator: Any) -> None:
        if self.warden:
            self.warden.cleared(allocator.size // allocator.page_size)

    def before_unmap(self, _saver: Any, tag: str | None) -> None:
        if self._voter and paging.covers_pool(tag):
            self._voter.unmapping()

    def after_map(self, _result: Any, _saver: Any, tag: str | None) -> None:
        if self._voter and paging.covers_pool(tag):
            self._voter.mapped()

    def before_cache(self, _tree: Any, req: Any, *_: Any, **__: Any) -> None:
        if self.warden:
            self.warden.caching(req)

    def after_cache(self, _result: Any, _tree: Any, req: Any, *_: Any, **__: Any) -> None:
        if self.warden:
            self.warden.cached(req)

    def before_release(self, req: Any, *_: Any, **__: Any) -> None:
        if self._voter:
            self._voter.handed_off(req)
        if self.warden:
            self.warden.releasing(req)
        elif reason := self._reporter.coverage.get(Check.OWNERSHIP.value):
            self._reporter.count_checks({Check.OWNERSHIP: reason})

    def after_release(self, *_: Any, **__: Any) -> None:
        if self._voter:
            self._voter.settle()

    # Decode's pages, which no step of its own fills

    def after_reserve(
        self,
        _slots: Any,
        _queue: Any,
        req: Any,
        prefix_indices: Any = None,
        prefix_len: int | None = None,
        total_prefix_len: int | None = None,
    ) -> None:
        if self.warden:
            self.warden.reserved(req, prefix_len or 0)

    def before_offer(self, *_: Any, **__: Any) -> None:
        if self.warden:
            self.warden.offering()

    def after_restore(self, _result: Any, req: Any, *_: Any, **__: Any) -> None:
        if self.warden:
            self.warden.arrived(req)

    after_start_restore = after_restore

    # Steps

    def before_launch(self, _scheduler: Any, batch: Any, *_: Any, **__: Any) -> None:
        if self.warden and _computes(batch):
            self.warden.launching(batch)

    def after_launch(self, result: Any, *_: Any, **__: Any) -> None:
        if self.warden:
            result._kvwatch_step = self.warden.step

    def before_result(self, _scheduler: Any, batch: Any, result: Any) -> None:
        if self._voter and _computes(batch):
            self._voter.judging(batch, getattr(result, "_kvwatch_step", self._voter.step))

    after_result = after_release

    def before_idle(self, *_: Any, **__: Any) -> None:
        if self.warden:
            self.warden.idle()

    def before_stream(self, _streamer: Any, reqs: Any, *_: Any, **__: Any) -> None:
        if self._voter:
            self._voter.streaming(reqs)
