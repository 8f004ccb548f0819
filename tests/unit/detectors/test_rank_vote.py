"""Two stages of two ranks each, as real processes on gloo."""

import functools

import pytest
import torch.distributed as dist

from kvwatch.detectors.ledger import rank_vote
from tests.unit.ranks import reports_of


def _rank(unready, rank, results):
    groups = {ranks: dist.new_group(ranks) for ranks in ((0, 1), (2, 3), (0, 2), (1, 3))}
    vote = rank_vote.GroupVote(*(group for ranks, group in groups.items() if rank in ranks))
    is_agreed = vote.all_ready(rank != unready)
    results.put(is_agreed and list(vote.combine([rank, 0])))
    dist.barrier()


@pytest.mark.parametrize("unready", [None, 1, 3])
def test_all_ranks_vote_or_none(tmp_path, monkeypatch, unready):

    work = functools.partial(_rank, unready)
    reported = reports_of(work, tmp_path, monkeypatch, ranks=4, reports=4)

    assert reported == [unready is None and [3, 0]] * 4
