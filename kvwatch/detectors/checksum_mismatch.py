"""The bytes that decode holds differ from the bytes that prefill sent."""

from kvwatch.core.findings import Kind
from kvwatch.core.stamp import Checksum
from kvwatch.detectors.evidence import Violation


def detect(sent: Checksum, received: Checksum) -> Violation | None:
    if sent.layout != received.layout or sent.value == received.value:
        return None
    return Violation(Kind.CHECKSUM_MISMATCH, "the KV bytes received differ from the bytes sent")
