"""Decode is about to read pages that it reserved and prefill did not write."""

from kvwatch.core.findings import Kind
from kvwatch.core.stamp import Stamp
from kvwatch.detectors.evidence import Reservation, Violation


def measure(reservation: Reservation, stamp: Stamp) -> dict[str, int]:
    """Reserved against written. Tokens decide, as pages hide a shortfall inside the last one."""
    first = max(0, stamp.start - reservation.start)
    end = min(reservation.tokens, stamp.start + stamp.tokens - reservation.start)
    written = max(0, end - first)
    whole = written == reservation.tokens
    # A page that lacks even one of its tokens holds someone else's.
    first_intact = -(-first // reservation.page_size)
    end_intact = reservation.pages if end == reservation.tokens else end // reservation.page_size
    return {
        "reserved_tokens": reservation.tokens,
        "written_tokens": written,
        "reserved_pages": reservation.pages,
        "written_pages": min(stamp.pages, reservation.pages) if not whole else reservation.pages,
        "unwritten_pages": reservation.pages - max(0, end_intact - first_intact),
    }


def detect(reservation: Reservation, stamp: Stamp) -> Violation | None:
    counts = measure(reservation, stamp)
    if not counts["unwritten_pages"]:
        return None
    detail = (
        f"decode reserved {reservation.tokens} tokens, prefill wrote {counts['written_tokens']}"
    )
    return Violation(Kind.UNWRITTEN_PAGES, detail, counts)
