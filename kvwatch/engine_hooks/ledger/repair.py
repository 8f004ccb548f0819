"""Puts the allocator right after a fault, so that it harms no further request."""

from typing import Any

import numpy as np
import torch

from kvwatch.engine_hooks.compat import paging
from kvwatch.engine_hooks.ledger.books import Books
from kvwatch.engine_hooks.ledger.inquiry import Inquiry
from kvwatch.engine_hooks.ledger.table import HELD


def mend_free_list(allocator: Any, books: Books) -> torch.Tensor:
    """Keep each page in it once, and none that a request reads.

    Returns its pages that the table still takes for allocated.
    """
    readers = Inquiry(books).recount_readers()
    listed = paging.free_pages(allocator)
    pages = listed.cpu().numpy()
    kept = pages[np.sort(np.unique(pages, return_index=True)[1])]
    free = torch.from_numpy(kept[readers[kept] == 0]).to(listed.device)
    paging.set_free_pages(allocator, free)
    # Their readers will free these, and that must not count as a second time.
    books.table.allocate(torch.from_numpy(kept[readers[kept] > 0]).to(listed.device))
    return free[books.table.columns[HELD][free] > 0]
