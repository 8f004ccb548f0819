"""A request's metadata row was written for another request."""

from kvwatch.core.findings import Kind
from kvwatch.detectors.evidence import Reservation, Violation


def detect(reservation: Reservation, row_room: int) -> Violation | None:
    # Rows are unsigned on most devices and signed on some.
    if (row_room - reservation.room) % 2**64 == 0:
        return None
    return Violation(Kind.REQUEST_MISMATCH, "the handoff metadata belongs to another request")
