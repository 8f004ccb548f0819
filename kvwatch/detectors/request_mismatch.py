"""A request's metadata row, or its KV, was written for another request."""

from kvwatch.core.findings import Kind
from kvwatch.detectors.evidence import Page, Reservation, Violation


def detect(reservation: Reservation, row_room: int) -> Violation | None:
    # Rows are unsigned on most devices and signed on some.
    if (row_room - reservation.room) % 2**64 == 0:
        return None
    return Violation(Kind.REQUEST_MISMATCH, "the handoff metadata belongs to another request")


def detect_in_cache(page: Page, lineage: int | None) -> Violation | None:
    """`lineage` is what the reader's own tokens give, or None where nothing may be shared."""
    if lineage is not None and (page.lineage == lineage or not (page.lineage and lineage)):
        return None
    detail = "the prefix cache gave it the KV of another prompt"
    return Violation(Kind.REQUEST_MISMATCH, detail, other=page.owner)
