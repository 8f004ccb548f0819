"""Two stages of two ranks each, as real processes on gloo."""

import multiprocessing

import pytest
import torch.distributed as dist

from kvwatch.detectors.ledger import rank_vote


def _rank(rank, unready, store_path, results):
    dist.init_process_group("gloo", store=dist.FileStore(store_path, 4), rank=rank, world_size=4)
    groups = {ranks: dist.new_group(ranks) for ranks in ((0, 1), (2, 3), (0, 2), (1, 3))}
    vote = rank_vote.GroupVote(*(group for ranks, group in groups.items() if rank in ranks))
    is_agreed = vote.all_ready(rank != unready)
    results.put(is_agreed and list(vote.combine([rank, 0])))
    dist.barrier()


@pytest.mark.parametrize("unready", [None, 1, 3])
def test_all_ranks_vote_or_none(tmp_path, monkeypatch, unready):
    monkeypatch.setattr(rank_vote, "_SHARED_MEMORY", tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    arguments = (unready, str(tmp_path / "store"), results)
    ranks = [context.Process(target=_rank, args=(rank, *arguments)) for rank in range(4)]
    try:
        for process in ranks:
            process.start()
        reported = [results.get(timeout=30) for _ in ranks]
    finally:
        for process in ranks:
            process.kill()
            process.join()

    assert reported == [unready is None and [3, 0]] * 4
