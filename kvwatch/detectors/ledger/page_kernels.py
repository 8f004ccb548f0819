"""`PageOps` in Triton. It agrees with `PageTwins` bit for bit, unless one call names a page twice.

Both then raise the flag. Every number that varies has a stated type and is not specialised on, so
that warm-up loads the only form of each kernel. Options are counts of pages, as Triton 3.9's
interpreter cannot make a mask from a scalar's comparison.
"""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import ParamSpec

import numpy as np
import torch
import triton
import triton.language as tl

from kvwatch.detectors.device import digest_kernels
from kvwatch.detectors.device.digest import SEALED_WORD, LocalBytes
from kvwatch.detectors.device.digest_kernels import sampled
from kvwatch.detectors.device.streams import Bridge
from kvwatch.detectors.interface import Int64s, PageBytes, PoolSpec
from kvwatch.detectors.ledger import page_table
from kvwatch.detectors.ledger.page_ops import Flags, Leaving, Marks, Run, Taking
from kvwatch.detectors.ledger.page_table import PageTable

_WIDTH = page_table.SEAL + 1
_GENERATION, _OWNER, _HELD, _READERS, _PREVIOUS, _WRITTEN, _HASH, _IDENTITY, _SEAL, _COLUMNS = (
    tl.constexpr(number) for number in range(_WIDTH + 1)
)
_STRANGER = tl.constexpr(page_table.STRANGER)
# The pages of one program.
BLOCK = 512
# So many programs share a run of pages that are to be sealed.
_MOST_PARTS = 1024
_Given = ParamSpec("_Given")


def _kernel(function: Callable[_Given, None]) -> triton.JITFunction:
    """Only the pool's own memory is known to be aligned, and only there does it matter."""
    parameters = inspect.signature(function).parameters.items()
    varying = [n for n, p in parameters if p.annotation is not tl.constexpr and n != "words"]
    return triton.jit(function, do_not_specialize=varying)


@triton.jit
def _items(block: tl.constexpr) -> tl.tensor:
    return tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)


@triton.jit
def _page_of(slot: tl.tensor, step: tl.constexpr, last: tl.constexpr) -> tl.tensor:
    page = slot.to(tl.int64) // step
    return tl.where((slot >= 0) & (page <= last), page, 0)


@triton.jit
def _raise(flag: tl.tensor, is_wrong: tl.tensor) -> None:
    tl.store(flag, 1, mask=tl.max(is_wrong.to(tl.int32)) > 0)


@triton.jit
def _keep(row: tl.tensor, kept: tl.tensor, is_in: tl.tensor) -> None:
    """Whatever follows may change the row."""
    for column in tl.static_range(_COLUMNS):
        tl.store(kept + column, tl.load(row + column, mask=is_in), mask=is_in)
    tl.debug_barrier()


@triton.jit
def _take(row: tl.tensor, owner: tl.tensor, is_in: tl.tensor, flag: tl.tensor) -> tl.tensor:
    """Returns the new generations."""
    earlier = tl.atomic_xchg(row + _OWNER, owner.to(tl.int32), mask=is_in, sem="relaxed")
    readers = tl.atomic_add(row + _READERS, 1, mask=is_in, sem="relaxed")
    tl.store(row + _HELD, 1, mask=is_in)
    for column in tl.static_range(_WRITTEN, _COLUMNS):
        tl.store(row + column, 0, mask=is_in)
    _raise(flag, is_in & ((earlier != 0) | (readers > 0)))
    return tl.atomic_add(row + _GENERATION, 1, mask=is_in, sem="relaxed") + 1


@_kernel
def _hold(
    cells: tl.tensor,
    slots: tl.tensor,
    count: tl.int64,
    step: tl.constexpr,
    last: tl.constexpr,
    block: tl.constexpr,
) -> None:
    item = _items(block)
    page = _page_of(tl.load(slots + item, mask=item < count, other=0), step, last)
    tl.store(cells + page * _COLUMNS + _HELD, 1, mask=item < count)


@_kernel
def _claim(
    cells: tl.tensor,
    flags: tl.tensor,
    flag: tl.int64,
    slots: tl.tensor,
    claims: tl.tensor,
    count: tl.int64,
    step: tl.constexpr,
    last: tl.constexpr,
    block: tl.constexpr,
) -> None:
    item = _items(block)
    is_in = item < count
    slot = tl.load(slots + tl.load(claims + item, mask=is_in, other=0), mask=is_in, other=0)
    owner = tl.load(claims + count + item, mask=is_in, other=0)
    _take(cells + _page_of(slot, step, last) * _COLUMNS, owner, is_in, flags + flag)


@_kernel
def _bind(
    cells: tl.tensor,
    flags: tl.tensor,
    flag: tl.int64,
    slots: tl.tensor,
    hashes: tl.tensor,
    pages: tl.tensor,
    generations: tl.tensor,
    kept: tl.tensor,
    place: tl.int64,
    count: tl.int64,
    inherited: tl.int64,
    serial: tl.int64,
    identity: tl.int64,
    shareable: tl.int64,
    size: tl.constexpr,
    step: tl.constexpr,
    last: tl.constexpr,
    block: tl.constexpr,
) -> None:
    item = _items(block)
    is_in, is_old = item < count, item < inherited
    page = _page_of(tl.load(slots + place + item * step, mask=is_in, other=0), step, last)
    row = cells + page * _COLUMNS
    _keep(row, kept + item * _COLUMNS, is_old)
    tl.atomic_add(row + _READERS, 1, mask=is_old, sem="relaxed")

    owner, found = tl.load(row + _OWNER, mask=is_old), tl.load(row + _HASH, mask=is_old)
    wanted = tl.load(hashes + item, mask=item < shareable, other=0)
    is_other = (item >= shareable) | ((found != wanted) & (found != 0) & (wanted != 0))
    is_other |= tl.load(row + _WRITTEN, mask=is_old) < size
    is_other |= tl.load(row + _IDENTITY, mask=is_old) != identity
    is_wrong = (tl.load(row + _HELD, mask=is_old) < 1) | (
        is_other & (owner != serial) & (owner != 0)
    )
    _raise(flags + flag, is_old & is_wrong)

    old = tl.load(row + _GENERATION, mask=is_old)
    new = _take(row, tl.zeros_like(item) + serial, is_in & (item >= inherited), flags + flag)
    tl.store(pages + item, page.to(tl.int32), mask=is_in)
    tl.store(generations + item, tl.where(is_old, old, new), mask=is_in)


@_kernel
def _leave(
    cells: tl.tensor,
    flags: tl.tensor,
    flag: tl.int64,
    slots: tl.tensor,
    marks: tl.tensor,
    bound: tl.tensor,
    generations: tl.tensor,
    hashes: tl.tensor,
    pages: tl.tensor,
    kept: tl.tensor,
    bound_count: tl.int64,
    checked: tl.int64,
    described: tl.int64,
    place: tl.int64,
    count: tl.int64,
    serial: tl.int64,
    let_go: tl.int64,
    written: tl.int64,
    identity: tl.int64,
    stranger_end: tl.int64,
    end: tl.int64,
    mark: tl.int64,
    decoded: tl.int64,
    committed: tl.int64,
    drafted: tl.int64,
    size: tl.constexpr,
    across: tl.constexpr,
    step: tl.constexpr,
    last: tl.constexpr,
    block: tl.constexpr,
) -> None:
    item = _items(block)
    is_in, is_bound, is_checked = item < count, item < bound_count, item < checked
    is_listed = is_in & (item >= bound_count)
    slot = tl.load(slots + place + (item - bound_count) * step, mask=is_listed, other=0)
    page = tl.load(bound + item, mask=is_bound, other=0) + _page_of(slot, step, last)
    row = cells + page * _COLUMNS
    tl.store(pages + item, page.to(tl.int32), mask=is_in)
    _keep(row, kept + item * _COLUMNS, is_checked)
    earlier = tl.load(generations + item, mask=is_checked, other=0)
    _raise(flags + flag, tl.load(row + _GENERATION, mask=is_checked, other=0) != earlier)
    tl.atomic_add(row + _READERS, -1, mask=item < let_go, sem="relaxed")

    is_own = is_in & (tl.load(row + _OWNER, mask=is_in, other=0) == serial)
    token = tl.arange(0, across)[None, :]
    at = item[:, None] * size + token
    value = tl.where(at < end, mark, tl.where(at < stranger_end, _STRANGER, 0))
    value = tl.where((at >= decoded) & (at < committed), serial, value)
    value = tl.where((at >= committed) & (at < drafted), -serial, value).to(tl.int32)
    is_signed = is_own[:, None] & (token < size) & (value != 0)
    tl.store(marks + page[:, None] * size + token, value, mask=is_signed)

    is_described = is_own & (item < described)
    filled = tl.minimum(tl.maximum(written - item * size, 0), size)
    tl.store(row + _WRITTEN, filled.to(tl.int32), mask=is_described)
    tl.store(row + _HASH, tl.load(hashes + item, mask=is_described), mask=is_described)
    tl.store(row + _IDENTITY, (tl.zeros_like(item) + identity).to(tl.int32), mask=is_described)


@_kernel
def _free(
    cells: tl.tensor,
    flags: tl.tensor,
    flag: tl.int64,
    page_ids: tl.tensor,
    kept: tl.tensor,
    count: tl.int64,
    last: tl.constexpr,
    block: tl.constexpr,
) -> None:
    item = _items(block)
    is_in = item < count
    page = _page_of(tl.load(page_ids + item, mask=is_in, other=0), 1, last)
    row, before = cells + page * _COLUMNS, kept + item * (_COLUMNS + 1)
    owner, readers = tl.load(row + _OWNER, mask=is_in), tl.load(row + _READERS, mask=is_in)
    _keep(row, before, is_in)
    held = tl.atomic_xchg(row + _HELD, 0, mask=is_in, sem="relaxed")
    tl.store(before + _HELD, held, mask=is_in)
    tl.store(before + _COLUMNS, page.to(tl.int32), mask=is_in)
    _raise(flags + flag, is_in & (page > 0) & ((held < 1) | (readers > 0)))
    tl.atomic_add(row + _GENERATION, 1, mask=is_in, sem="relaxed")
    tl.store(row + _PREVIOUS, owner, mask=is_in & (owner > 0))
    tl.store(row + _OWNER, 0, mask=is_in)
    for column in tl.static_range(_WRITTEN, _COLUMNS):
        tl.store(row + column, 0, mask=is_in)


@_kernel
def _seal(
    cells: tl.tensor,
    flags: tl.tensor,
    flag: tl.int64,
    slots: tl.tensor,
    words: tl.tensor,
    taps: tl.tensor,
    runs: tl.tensor,
    more: tl.tensor,
    broken: tl.tensor,
    run_count: tl.int64,
    first: tl.int64,
    sealer: tl.int64,
    count: tl.int64,
    before: tl.int64,
    sample: tl.int64,
    step: tl.constexpr,
    last: tl.constexpr,
    buffers: tl.constexpr,
    lanes: tl.constexpr,
    across: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """After the runs come `count` more pages: from the `first` on, or if that is 0, those given."""
    is_run, run = tl.program_id(0) < run_count, runs + tl.program_id(0) * 4
    place = tl.load(run, mask=is_run, other=0)
    serial = tl.where(is_run, tl.load(run + 1, mask=is_run, other=0), sealer)
    end = tl.where(is_run, tl.load(run + 2, mask=is_run, other=0), count)
    out = broken + 4 * tl.where(is_run, tl.load(run + 3, mask=is_run, other=0), before)
    listed, given = tl.where(is_run, end, 0), tl.where(is_run | (first > 0), 0, end)
    start = tl.program_id(1).to(tl.int64) * block
    while start < end:
        item = start + tl.arange(0, block)
        is_in = item < end
        slot = tl.load(slots + place + item * step, mask=item < listed, other=0)
        page = tl.where(item < given, tl.load(more + item, mask=item < given), first + item)
        page = tl.where(item < listed, _page_of(slot, step, last), page)
        row = cells + page * _COLUMNS
        seal, owner = tl.load(row + _SEAL, mask=is_in, other=0), tl.load(row + _OWNER, mask=is_in)
        # Another program may be sealing the same page, and each warp loads the seal for itself. So
        # what is read must not depend on the seal.
        is_held = tl.load(row + _HELD, mask=is_in, other=0) > 0
        is_new = is_held & (seal == 0) & (owner == serial)
        digest = sampled(words, taps, page, is_held, sample, buffers, lanes, across)
        found = (digest >> 33).to(tl.int32) | 1
        is_broken = is_held & (seal != 0) & (seal != found)
        tl.store(row + _SEAL, found, mask=is_new)
        tl.store(out + 4 * item, tl.where(is_broken, page, 0).to(tl.int32), mask=is_in)
        tl.store(out + 4 * item + 1, tl.load(row + _GENERATION, mask=is_broken), mask=is_broken)
        tl.store(out + 4 * item + 2, owner, mask=is_broken)
        tl.store(out + 4 * item + 3, tl.load(row + _PREVIOUS, mask=is_broken), mask=is_broken)
        _raise(flags + flag, is_broken)
        start += tl.num_programs(1) * block


class PageKernels:
    """For the scheduler's thread, whose current device is the pool's."""

    def __init__(
        self, spec: PoolSpec, table: PageTable, marks: torch.Tensor, flags: Flags, bridge: Bridge
    ) -> None:
        self._size, self._shape = spec.page_size, (spec.slots_per_page, spec.pages)
        self._slots, self._cells, self._marks = spec.slots.view(-1), table.cells, marks
        self._flags, self._bridge = flags, bridge
        # Stand in for what a call does not have.
        self._no_ints, self._no_runs = self._empty(1), self._cells.new_empty(4, dtype=torch.int64)
        self._warm_up()

    def hold(self, slots: torch.Tensor) -> None:
        count = len(slots)
        _hold[_grid(count)](self._cells, slots.contiguous(), count, *self._shape, BLOCK)

    def claim(self, slots: torch.Tensor, claims: Int64s) -> bool:
        count, given = claims.shape[1], self._bridge.upload(np.ascontiguousarray(claims))
        _claim[_grid(count)](*self._table(), slots.contiguous(), given, count, *self._shape, BLOCK)
        return True

    def bind(self, taking: Taking) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
        count, hashes = taking.count, taking.hashes
        found = self._empty(count), self._empty(count), self._empty(taking.inherited, _WIDTH)
        _bind[_grid(count)](
            *(*self._table(), self._slots, self._no_ints if hashes is None else hashes, *found),
            *(taking.place, count, taking.inherited, taking.serial, taking.identity),
            *(0 if hashes is None else taking.inherited, self._size, *self._shape, BLOCK),
        )
        return found

    def leave(self, leaving: Leaving) -> tuple[torch.Tensor, torch.Tensor | None]:
        count, optional = leaving.count, (leaving.generations, leaving.hashes)
        checked, described = (0 if given is None else len(given) for given in optional)
        pages, kept = self._empty(count), self._empty(checked, _WIDTH)
        across = triton.next_power_of_2(self._size)
        block = max(1, min(BLOCK, 4 * BLOCK // across))
        _leave[_grid(count, block)](
            *(*self._table(), self._slots, self._marks, leaving.bound),
            *(self._no_ints if given is None else given for given in optional),
            *(pages, kept, len(leaving.bound), checked, described, leaving.place, count),
            *(leaving.serial, count * leaving.lets_go, leaving.written, leaving.identity),
            *(getattr(leaving.marks, field.name) for field in dataclasses.fields(Marks)),
            *(self._size, across, *self._shape, block),
        )
        return pages, kept if checked else None

    def free(self, page_ids: torch.Tensor) -> torch.Tensor | None:
        count = len(page_ids)
        given = (page_ids.contiguous(), kept := self._empty(count, _WIDTH + 1))
        _free[_grid(count)](*self._table(), *given, count, self._shape[1], BLOCK)
        return kept

    def seal(
        self,
        content: PageBytes,
        runs: Sequence[Run],
        more: torch.Tensor | range,
        sealer: int,
        then: Callable[[torch.Tensor], None],
    ) -> None:
        assert isinstance(content, LocalBytes), "remote bytes need the table on the host"
        taps, placed, before = content.digester.sealed, [], 0
        for run in runs:
            placed.append((*run, before))
            before += run[2]
        on_device = self._bridge.upload(np.array(placed)) if runs else self._no_runs
        first, given = (more.start, self._no_ints) if isinstance(more, range) else (0, more)
        shape, broken = digest_kernels.shape_of(taps), self._empty(before + len(more), 4)
        (parts,) = _grid(max([len(more), *(run[2] for run in runs)]), shape[-1])
        _seal[len(runs) + 1, min(parts, _MOST_PARTS)](
            *(*self._table(), self._slots, taps.words, taps.on_device, on_device, given, broken),
            *(len(runs), first, sealer, len(more), before, SEALED_WORD, *self._shape, *shape),
        )
        then(broken)

    def _warm_up(self) -> None:
        """Each runs on no page at all. A load in mid-service can run out of memory."""
        for slots in (self._no_ints[:0], self._no_runs[:0]):
            self.hold(slots)
            self.claim(slots, np.zeros((2, 0), dtype=np.int64))
            self.free(slots)
        pages, _, _ = self.bind(Taking(0, 0, 0, 0, 0, None))
        numbers = dict.fromkeys(("place", "count", "serial", "written", "identity"), 0)
        self.leave(
            Leaving(
                bound=pages, lets_go=False, generations=None, marks=Marks(), hashes=None, **numbers
            )
        )

    def _table(self) -> tuple[torch.Tensor, torch.Tensor, int]:
        return self._cells, self._flags.words, self._flags.current

    def _empty(self, *shape: int) -> torch.Tensor:
        return self._cells.new_empty(shape)


def _grid(count: int, block: int | None = None) -> tuple[int]:
    return (max(1, -(-count // (block or BLOCK))),)
