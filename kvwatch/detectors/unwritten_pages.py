"""Decode is about to read pages that it reserved and prefill did not write."""

from kvwatch.core.findings import Kind
from kvwatch.core.stamp import Stamp
from kvwatch.detectors.evidence import Reservation, Violation


def measure(reservation: Reservation, stamp: Stamp) -> dict[str, int]:
    """Reserved against written. Tokens decide, as pages hide a shortfall inside the last one."""
    first = max(reservation.start, stamp.start)
    end = min(reservation.start + reservation.tokens, stamp.start + stamp.tokens)
    written = max(0, end - first)
    whole = written == reservation.tokens
    return {
        "reserved_tokens": reservation.tokens,
        "written_tokens": written,
        "reserved_pages": reservation.pages,
        "written_pages": min(stamp.pages, reservation.pages) if not whole else reservation.pages,
        # A page that lacks even one of its tokens holds someone else's.
        "unwritten_pages": 0 if whole else reservation.pages - written // reservation.page_size,
    }


def detect(reservation: Reservation, stamp: Stamp) -> Violation | None:
    counts = measure(reservation, stamp)
    if not counts["unwritten_pages"]:
        return None
    detail = (
        f"decode reserved {reservation.tokens} tokens, prefill wrote {counts['written_tokens']}"
    )
    return Violation(Kind.UNWRITTEN_PAGES, detail, counts)
