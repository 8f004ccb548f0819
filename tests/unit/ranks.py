"""Ranks as real processes, on gloo and shared memory."""

import multiprocessing

import torch.distributed as dist

from kvwatch.detectors.ledger import rank_vote


def reports_of(work, tmp_path, monkeypatch, *, ranks, reports):
    """Calls `work(rank, results)` on each rank, and gives the first so many that they put there."""
    monkeypatch.setattr(rank_vote, "_SHARED_MEMORY", tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    context = multiprocessing.get_context("fork")
    results = context.Queue()

    def run(rank):
        store = dist.FileStore(str(tmp_path / "store"), ranks)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
        work(rank, results)

    processes = [context.Process(target=run, args=(rank,)) for rank in range(ranks)]
    try:
        for process in processes:
            process.start()
        return [results.get(timeout=30) for _ in range(reports)]
    finally:
        for process in processes:
            process.kill()
            process.join()
