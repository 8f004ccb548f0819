"""A request is about to read pages that were reserved for it and never written."""

from kvwatch.core.findings import Kind
from kvwatch.core.page_maps import PageMap
from kvwatch.core.stamp import Stamp
from kvwatch.detectors.evidence import Page, Reservation, Violation


def _written(reservation: Reservation, stamp: Stamp) -> tuple[int, range]:
    """How many of the reserved tokens were written, and which pages have all of theirs."""
    first = max(0, stamp.start - reservation.start)
    end = min(reservation.tokens, stamp.start + stamp.tokens - reservation.start)
    # A page that lacks even one of its tokens holds someone else's.
    first_intact = -(-first // reservation.page_size)
    end_intact = reservation.pages if end == reservation.tokens else end // reservation.page_size
    return max(0, end - first), range(first_intact, end_intact)


def measure(reservation: Reservation, stamp: Stamp) -> dict[str, int]:
    """Reserved against written. Tokens decide, as pages hide a shortfall inside the last one."""
    written, intact = _written(reservation, stamp)
    whole = written == reservation.tokens
    return {
        "reserved_tokens": reservation.tokens,
        "written_tokens": written,
        "reserved_pages": reservation.pages,
        "written_pages": reservation.pages if whole else min(stamp.pages, reservation.pages),
        "unwritten_pages": reservation.pages - len(intact),
    }


def detect(reservation: Reservation, stamp: Stamp) -> Violation | None:
    counts = measure(reservation, stamp)
    if not counts["unwritten_pages"]:
        return None
    detail = (
        f"decode reserved {reservation.tokens} tokens, prefill wrote {counts['written_tokens']}"
    )
    if stamp.truncates:
        detail += ", having truncated the prompt to its own limit (--allow-auto-truncate)"
    total, intact = reservation.pages, _written(reservation, stamp)[1]
    gaps = [(0, intact.start), (intact.stop, total)] if intact else [(0, total)]
    pages = PageMap(total, tuple((first, end) for first, end in gaps if first < end))
    return Violation(Kind.UNWRITTEN_PAGES, detail, counts, pages=pages)


def detect_at_first_step(reserved_tokens: int, written_tokens: int) -> Violation | None:
    if written_tokens >= reserved_tokens:
        return None
    detail = f"it began to decode with {written_tokens} of its {reserved_tokens} tokens written"
    counts = {"reserved_tokens": reserved_tokens, "written_tokens": written_tokens}
    return Violation(Kind.UNWRITTEN_PAGES, detail, counts)


def detect_in_cache(page: Page, page_size: int) -> Violation | None:
    if page.written >= page_size:
        return None
    detail = "the prefix cache gave it a page that was never fully written"
    return Violation(Kind.UNWRITTEN_PAGES, detail, other=page.previous)
