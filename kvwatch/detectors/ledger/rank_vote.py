"""Makes the ranks of an attention group fail the same requests on the same step."""

import collections
import contextlib
import datetime
import fcntl
import mmap
import os
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store

_LEADER_WAITS = datetime.timedelta(seconds=60)
_OTHERS_WAIT = 3 * _LEADER_WAITS
_SHARED_MEMORY = "/dev/shm"
# A rank that is this late is not just behind: from then on, waiting for it leaves the core free.
_SPIN_S, _NAP_S = 0.02, 0.0005
# By the group's ranks: groups along different axes may share a leader, and poll unequally often.
_polls = collections.Counter[str]()


class _SharedMemoryFlag:
    """Tells ranks on one host whether any has a vote to cast, for a hundredth of a collective.

    Each posts one word a round, which holds the round's number and its answer, so no ordering of
    stores matters. None can be more than a round ahead, so two rows suffice. Each also locks a byte
    of the file, which the kernel unlocks when it dies.
    """

    def __init__(self, path: str, rank: int, ranks: int) -> None:
        # Closing any descriptor of the file would drop this process's lock.
        self._file = Path(path).open("r+b")  # noqa: SIM115
        self._words = memoryview(mmap.mmap(self._file.fileno(), 16 * ranks)).cast("q")
        fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, rank)
        self._rank, self._ranks, self._round = rank, ranks, 0
        self._dead: int | None = None

    def anyone(self, has_vote: bool) -> bool:
        """Raises once a rank has died, as a collective would."""
        if self._dead is None:
            self._round += 1
            first, posted = self._round % 2 * self._ranks, self._round << 1
            self._words[first + self._rank] = posted | has_vote
            row = self._words[first : first + self._ranks]
            if min(row) >= posted or self._wait(row, posted):
                return max(row) > posted
        raise ConnectionError(f"rank {self._dead} of this attention group has died")

    def _wait(self, row: Sequence[int], posted: int) -> bool:
        spin_until = time.monotonic() + _SPIN_S
        while min(row) < posted:
            if time.monotonic() < spin_until:
                os.sched_yield()
                continue
            time.sleep(_NAP_S)
            for rank in range(self._ranks):
                # Read again, as it may have posted just before it died.
                if row[rank] < posted and not self._is_alive(rank) and row[rank] < posted:
                    self._dead = rank
                    return False
        return True

    def _is_alive(self, rank: int) -> bool:
        try:
            fcntl.lockf(self._file, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, rank)
        except OSError:
            return True
        return False


class _AxisVote:
    """`group` is one of the engine's own CPU groups."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group
        self._flag: _SharedMemoryFlag | None = None

    def all_ready(self, ready: bool) -> bool:
        """Whether every rank will vote."""
        if self._poll(ready) is None:
            return False
        self._flag = self._open_flag()
        return True

    def combine(self, votes: Sequence[int]) -> Sequence[int]:
        """The highest vote for each place. Every rank must call this, whatever it has found."""
        if self._flag and not self._flag.anyone(votes.count(0) < len(votes)):
            return votes
        tally = torch.frombuffer(bytearray(votes), dtype=torch.uint8)
        dist.all_reduce(tally, dist.ReduceOp.MAX, self._group)
        return tally.tolist()

    def _open_flag(self) -> _SharedMemoryFlag | None:
        """None unless every rank can open the leader's file."""
        rank, ranks = dist.get_rank(self._group), dist.get_world_size(self._group)
        with contextlib.ExitStack() as stack:
            path, board = "", None
            with contextlib.suppress(OSError):
                if rank == 0:
                    descriptor, name = tempfile.mkstemp(dir=_SHARED_MEMORY, prefix="kvwatch-")
                    stack.callback(Path(name).unlink, missing_ok=True)
                    with os.fdopen(descriptor, "wb") as file:
                        file.write(bytes(16 * ranks))
                    path = name
            with contextlib.suppress(OSError):
                board = _SharedMemoryFlag(self._poll(True, path) or "", rank, ranks)
            return None if self._poll(board is not None) is None else board

    def _poll(self, yes: bool, message: str = "") -> str | None:
        """The leader's message if all say yes. No collective: a rank may lack the plugin."""
        ranks = dist.get_process_group_ranks(self._group)
        _polls[members := ",".join(map(str, ranks))] += 1
        prefix = f"kvwatch/{members}/{_polls[members]}/"
        store = dist.distributed_c10d._get_default_store()
        store.set(f"{prefix}{dist.get_rank()}", "+" if yes else "-")
        # Only the leader's clock decides, so a slow rank cannot leave the others of two minds.
        if dist.get_rank() == ranks[0]:
            answers = _read(store, [f"{prefix}{rank}" for rank in ranks], _LEADER_WAITS)
            store.set(f"{prefix}decision", f"+{message}" if set(answers) == {"+"} else "-")
        (decision,) = _read(store, [f"{prefix}decision"], _OTHERS_WAIT)
        return decision[1:] if decision.startswith("+") else None


class GroupVote:
    """Takes this rank's group along each axis of parallelism. A rank on its own has none."""

    def __init__(self, *groups: dist.ProcessGroup) -> None:
        self._groups = [_AxisVote(group) for group in groups]

    def all_ready(self, ready: bool) -> bool:
        for group in self._groups:
            ready = group.all_ready(ready)
        return ready

    def combine(self, votes: Sequence[int]) -> Sequence[int]:
        for group in self._groups:
            votes = group.combine(votes)
        return votes


def _read(store: Store, names: list[str], patience: datetime.timedelta) -> list[str]:
    try:
        store.wait(names, patience)
    except RuntimeError:
        return ["-"]
    return [store.get(name).decode() for name in names]
