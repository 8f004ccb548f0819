"""What a fleet needs of the place that holds its state: keys, revisions, watches and leases."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from kvwatch.core.messages import KvwatchError

# Under a fleet's root: what every agent mirrors, and what only the asker of a question reads.
SHARED, ANSWERS = "shared/", "answers/"


class StoreError(KvwatchError):
    """The store did not confirm a call. A write may have happened all the same."""


class CompactedError(StoreError):
    """A watch cannot go on from where the last one ended."""


@dataclass(frozen=True)
class Entry:
    key: str
    # None for a key that is gone.
    value: bytes | None
    # It rises with each change of any key.
    revision: int
    lease: str | None = None


class Store(Protocol):
    """Safe to call from several threads. A prefix is `SHARED`, or one folder of `ANSWERS`."""

    def read(self, prefix: str) -> tuple[list[Entry], int]:
        """Everything under `prefix`, and the revision at which that was so."""

    def watch(self, prefix: str, after: int) -> Iterator[list[Entry]]:
        """Changes since the revision `after`, in order. It yields once as soon as it is open.

        When it ends without an error, the next may go on from its last change.
        """

    def put(self, key: str, value: bytes, lease: str | None = None) -> None:
        """With a `lease`, the key goes when that ends."""

    def swap(
        self, key: str, revision: int, value: bytes, lease: str | None = None
    ) -> tuple[bool, Entry]:
        """Write only if the key is still at `revision`, 0 for absent. Returns what it now holds."""

    def delete(self, key: str) -> None: ...

    def delete_under(self, prefix: str) -> None:
        """The keys may go a little later."""

    def grant(self, seconds: int) -> str:
        """A lease, which ends no sooner than `seconds` after the last call that renewed it."""

    def renew(self, lease: str) -> bool:
        """False if it has run out."""

    def revoke(self, lease: str) -> None: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class Pace:
    """How hard an agent may press its store."""

    # Between two looks for the answers to a question.
    poll_s: float = 0.05
    # What all nodes would do at one moment is spread over so long for each node.
    spread_s: float = 0
