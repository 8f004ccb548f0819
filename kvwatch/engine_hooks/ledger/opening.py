"""Builds a rank's ledger over the engine's allocator, page table and pool."""

import functools
from typing import Any

import torch

from kvwatch.core.reports import ACTIVE, Check
from kvwatch.engine_hooks import buffers
from kvwatch.engine_hooks.compat import paging
from kvwatch.engine_hooks.digest import Digester
from kvwatch.engine_hooks.ledger.agreement import Agreement
from kvwatch.engine_hooks.ledger.books import Books
from kvwatch.engine_hooks.ledger.seals import Seals
from kvwatch.engine_hooks.ledger.table import Table
from kvwatch.engine_hooks.ledger.warden import Warden, WardenSetup
from kvwatch.engine_hooks.reporter import Reporter
from kvwatch.engine_hooks.settings import OFF, Settings
from kvwatch.engine_hooks.stream import bridge_to, side_stream

# Pages checked again for each step. A GPU reads them all at once, where a CPU takes each in turn.
SWEEP_PAGES = {"cpu": 4, "cuda": 64}


def open_ledger(
    scheduler: Any, settings: Settings, agreement: Agreement, reporter: Reporter
) -> tuple[Warden, dict[Check, str]]:
    """Returns it with the coverage of the checks that come with it."""
    pool = scheduler.token_to_kv_pool_allocator.get_kvcache()
    allocator = paging.page_allocator(scheduler.token_to_kv_pool_allocator)
    rows = scheduler.req_to_token_pool.req_to_token
    device = rows.device
    table = Table(allocator.size // allocator.page_size, allocator.page_size, device)
    books = Books(table, rows, bridge_to(device), sharing=not scheduler.tree_cache.disable)
    # After a change of role the cache can hold pages. They count as written by nobody known.
    table.allocate(torch.arange(1, table.pages + 1, device=device))
    table.release_unused(paging.free_pages(allocator))

    kv = _open_buffers(pool, table)
    seals, coverage = None, {Check.SEALS: ACTIVE if kv else "unknown_pool"}
    if settings.checksum == OFF:
        coverage[Check.SEALS] = "checksum_off"
    elif kv:
        digester = Digester(kv)
        digester.warm_up()
        seals = Seals(books, digester, settings.sweep_pages or SWEEP_PAGES[device.type])
    if settings.scrub:
        coverage[Check.SCRUB] = ACTIVE if kv else "unknown_pool"
    if paging.has_side_state(pool):
        coverage[Check.STATE_OWNERSHIP] = "handoff_only"
    setup = WardenSetup(
        allocator=scheduler.token_to_kv_pool_allocator,
        tree_cache=scheduler.tree_cache,
        agreement=agreement,
        hands_off=scheduler.disaggregation_mode.value == "prefill",
        side_stream=side_stream(device),
        scrubbed=kv if settings.scrub else None,
        after_forward=functools.partial(paging.wait_for_forward, scheduler),
    )
    return Warden(setup, books, seals, reporter), coverage


def _open_buffers(pool: Any, table: Table) -> buffers.PagedBuffers | None:
    try:
        columns = pool.get_contiguous_buf_infos()
    except (AssertionError, NotImplementedError):  # a layout that the engine cannot transfer either
        return None
    kv = buffers.from_columns(table.cells.device, *columns)
    return kv if kv.page_count > table.pages else None
