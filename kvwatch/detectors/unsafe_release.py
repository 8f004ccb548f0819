"""Decode freed an aborted request's pages while prefill may still be writing to them."""

from kvwatch.core.findings import Kind
from kvwatch.detectors.evidence import Violation


def detect(*, aborted: bool, acknowledged: bool, pages: int) -> Violation | None:
    """For a request whose pages were offered to prefill, and whose transfer never completed."""
    if acknowledged or not aborted:
        return None
    detail = "pages were released before prefill had acknowledged the abort"
    return Violation(Kind.UNSAFE_RELEASE, detail, {"pages": pages})
