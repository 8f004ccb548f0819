"""The two halves of a request do not belong together, for a reason that a caller can choose.

Prefill and decode are paired by a room number in the request body. A caller who reuses a room,
or sends the two nodes different requests, makes a bad handoff on any deployment. That request
must fail, but it is no evidence against the deployment. Nor is a request that is aborted on prefill
alone.
"""

from kvwatch.core.findings import Kind
from kvwatch.core.stamp import Stamp, Unhashed
from kvwatch.detectors import unwritten_pages
from kvwatch.detectors.evidence import Reservation, Violation


def detect(reservation: Reservation, stamp: Stamp) -> Violation | None:
    if reservation.prompt in (None, stamp.prompt) or _is_truncated(reservation, stamp):
        return None
    return Violation(Kind.MISPAIRED_REQUEST, "prefill and decode were given different prompts")


def _is_truncated(reservation: Reservation, stamp: Stamp) -> bool:
    """Whether prefill cut the prompt to its limit, and decode reserved beyond that.

    No caller can bring that about where decode's limit is no higher than prefill's.
    """
    return (
        stamp.truncates
        and reservation.begins_with(stamp.prompt)
        and unwritten_pages.detect(reservation, stamp) is not None
    )


def detect_abort(stamp: Stamp) -> Violation | None:
    if stamp.unhashed is not Unhashed.ABORTED:
        return None
    return Violation(Kind.MISPAIRED_REQUEST, "prefill aborted the request while it sent its pages")


def reattribute(violation: Violation, reservation: Reservation, stamp: Stamp | None) -> Violation:
    """Return another detector's violation as a mispairing if the caller could have caused it."""
    if violation.kind is Kind.MISPAIRED_REQUEST or (stamp and stamp.fault is violation.kind):
        return violation
    if reservation.shared_room or (stamp and stamp.shared_room):
        cause = "several requests used one bootstrap room"
    elif stamp and stamp.refused:
        cause = "prefill alone rejected the request, and not for its length"
    else:
        return violation
    return Violation(Kind.MISPAIRED_REQUEST, f"{cause}: {violation.detail}", violation.counts)
