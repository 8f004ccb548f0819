"""A page changed after it was complete."""

from kvwatch.core.findings import Kind
from kvwatch.detectors.evidence import Page, Violation


def detect(page: Page, digest: int) -> Violation | None:
    if page.seal in (0, digest):
        return None
    # The usual writer is a transfer for the page's last owner, which was aborted.
    return Violation(Kind.LATE_WRITE, "a complete page was overwritten", other=page.previous)
