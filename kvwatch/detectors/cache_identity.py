"""A prefix hit crossed a salt or an adapter. Page, owner and bytes are all valid."""

from kvwatch.core.findings import Kind
from kvwatch.detectors.evidence import Page, Violation


def detect(page: Page, identity: int) -> Violation | None:
    if page.identity == identity:
        return None
    detail = "the prefix cache gave it pages written under another salt or adapter"
    return Violation(Kind.CACHE_IDENTITY, detail, other=page.owner)
