"""Records with ordinary values, for tests to vary one field of."""

from kvwatch.core.findings import Finding, Kind
from kvwatch.core.reports import EngineFacts

MODEL = "acme/model@v1"


class Clock:
    def __init__(self, now=1000.0):
        self.now = now

    def __call__(self):
        return self.now


def facts(**changes):
    fields = {
        "engine": "node-1:30001",
        "node": "node-1",
        "rank": 0,
        "leader": True,
        "role": "decode",
        "model": MODEL,
        "version": "1.0.1",
        "pool_tokens": 2560,
        "page_size": 4,
        "context_length": 2048,
        "input_limit": 2042,
    }
    return EngineFacts(**fields | changes)


def finding(kind=Kind.UNWRITTEN_PAGES, **changes):
    return Finding(**{"kind": kind, "detail": "a test", "model": MODEL, "node": "node-1"} | changes)
