"""The least that an adapter supplies: it knows only `detectors/interface.py`.

Its table lists pages and not slots, and a page's content is one number.
"""

from dataclasses import dataclass, field

import numpy as np
import torch

from kvwatch.core.control import Mode
from kvwatch.detectors.interface import PoolSpec
from kvwatch.detectors.ledger.ledger import Ledger
from kvwatch.detectors.ledger.pool_ledger import PoolLedger
from kvwatch.detectors.ledger.rank_vote import GroupVote
from tests.rig.scheduler import Recorder

PAGES, PAGE_SIZE = 40, 4


@dataclass(eq=False)
class Seq:
    id: str
    row: int
    prompt: list[int]
    identity: tuple = ()
    output_tokens: int = 0
    allocated_tokens: int = 0
    error: str | None = None
    # By pool.
    pages: dict = field(default_factory=dict)
    exemption, is_running, tenant, media = None, True, None, ()

    @property
    def prompt_tokens(self):
        return len(self.prompt)

    @property
    def committed_tokens(self):
        return self.prompt_tokens + max(0, self.output_tokens - 1)

    def token_ids(self):
        return np.array(self.prompt + [7] * self.output_tokens)

    def fail(self, message):
        self.error = message


class Pool:
    """It is its own `PageBytes`. A remote one answers when `answer` is called."""

    def __init__(self, name, sink, *, is_remote):
        self.spec = PoolSpec(
            name=name,
            pages=PAGES,
            page_size=PAGE_SIZE,
            slots=torch.zeros((8, PAGES), dtype=torch.int32),
            slots_per_page=1,
            has_prefix_cache=True,
        )
        self.is_remote, self.content = is_remote, torch.zeros(PAGES + 1, dtype=torch.int64)
        self._free, self._answers = list(range(1, PAGES + 1)), []
        self.ledger = PoolLedger(self, self, sink, sweep_pages=PAGES, scrubs=False)

    def row(self, seq):
        return seq.row

    def free_pages(self):
        return torch.tensor(self._free, dtype=torch.int64)

    def set_free_pages(self, pages):
        self._free = pages.tolist()

    def has_queued_frees(self):
        return False

    def evict_cache(self):
        """Nothing stays cached once its request has ended."""

    def digest(self, pages, then):
        self._answers.append((then, self.content[pages] << 34))
        if not self.is_remote:
            self.answer()

    def answer(self):
        answers, self._answers = self._answers, []
        for then, digests in answers:
            then(digests)

    def give(self, seq, tokens, shared=()):
        seq.allocated_tokens = max(seq.allocated_tokens, tokens)
        own = seq.pages.setdefault(self.spec.name, list(shared))
        new = [self._free.pop(0) for _ in range(-(-tokens // PAGE_SIZE) - len(own))]
        own += new
        self.spec.slots[seq.row, : len(own)] = torch.tensor(own)
        if new:
            self.ledger.allocated(torch.tensor(new))

    def write(self, seq, first, end, value):
        self.content[seq.pages[self.spec.name][first // PAGE_SIZE : -(-end // PAGE_SIZE)]] += value

    def free(self, pages):
        self.ledger.freed(torch.tensor(pages))
        self._free[:0] = pages


class Engine:
    def __init__(self, pools=("kv",), *, is_remote=False):
        self.sink, self.running, self._rows = Recorder(Mode.ENFORCE), [], iter(range(8))
        self.pools = {name: Pool(name, self.sink, is_remote=is_remote) for name in pools}
        ledgers = [pool.ledger for pool in self.pools.values()]
        self.ledger = Ledger(ledgers, GroupVote(), self.sink, hands_off=False)

    def admit(self, name, *, shares=None, token=1, identity=()):
        """Its prompt has two whole pages, which it `shares` with another request or computes."""
        seq = Seq(name, next(self._rows), [token] * (2 * PAGE_SIZE + 1), identity)
        cached = 2 * PAGE_SIZE if shares else 0
        for pool in self.pools.values():
            pool.give(seq, seq.prompt_tokens, shares.pages[pool.spec.name][:2] if shares else ())
        self.ledger.extend([seq], [cached], [seq.prompt_tokens - cached])
        for pool in self.pools.values():
            pool.write(seq, cached, seq.prompt_tokens, 1 + seq.row)
        self.ledger.end_step(self.ledger.step, [seq])
        seq.output_tokens = 1
        for pool in self.pools.values():
            pool.ledger.rebinding(seq)
            pool.ledger.rebound(seq)
        self.running += [seq] * (seq.error is None)
        return seq

    def step(self, times=1, *, drafts=0):
        """Every draft is written and then rejected."""
        for _ in range(times):
            seqs = self.running
            lengths = [seq.committed_tokens + 1 + drafts for seq in seqs]
            for pool in self.pools.values():
                for seq, length in zip(seqs, lengths, strict=True):
                    pool.give(seq, length)
            self.ledger.speculate(seqs) if drafts else self.ledger.decode(seqs, lengths)
            for pool in self.pools.values():
                for seq, length in zip(seqs, lengths, strict=True):
                    pool.write(seq, seq.committed_tokens, length, 1)
                pool.answer()
            self.ledger.end_step(self.ledger.step, seqs)
            for seq in seqs:
                seq.output_tokens += 1
            self.running = [seq for seq in seqs if seq.error is None]

    def end(self, seq):
        self.running.remove(seq)
        self.ledger.releasing(seq)
        for name, pages in seq.pages.items():
            self.pools[name].free(pages)

    def said(self):
        return [(f.kind, f.request_id, f.previous_owner) for f in self.sink.findings]
