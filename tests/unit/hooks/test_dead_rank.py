"""Real processes, on gloo and shared memory."""

import multiprocessing
import os
import signal

import pytest
import torch

from kvwatch.detectors.ledger import rank_vote
from tests.unit.hooks.test_ledger import admit, slots_of, start, steps

pytestmark = pytest.mark.usefixtures("without_sglang")


def _rank(rank, dying, store_path, results):
    store = torch.distributed.FileStore(store_path, 3)
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=3)
    ranks = rank_vote.GroupVote(torch.distributed.group.WORLD)
    assert ranks.all_ready(True)
    engine = start(ranks=ranks)
    victim = admit(engine, "victim")
    steps(engine, 3)
    if rank == dying:
        os.kill(os.getpid(), signal.SIGKILL)
    engine.allocator.free(slots_of(engine, victim, 1))
    steps(engine, 3)
    blind = {finding.detail for finding in engine.findings if finding.kind == "blind"}
    results.put((victim.finished(), engine.served_wrongly, "ConnectionError" in str(blind)))
    signal.pause()


@pytest.mark.parametrize("dying", [0, 2])
def test_ranks_stop_waiting_for_a_dead_one_and_keep_their_own_verdicts(
    tmp_path, monkeypatch, dying
):
    monkeypatch.setattr(rank_vote, "_SHARED_MEMORY", tmp_path)
    # Every wait looks for the dead, so a live rank that was taken for one would show.
    monkeypatch.setattr(rank_vote, "_SPIN_S", 0, raising=False)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    arguments = (dying, str(tmp_path / "store"), results)
    ranks = [context.Process(target=_rank, args=(rank, *arguments)) for rank in range(3)]
    try:
        for process in ranks:
            process.start()
        reported = [results.get(timeout=30) for _ in range(2)]
    finally:
        for process in ranks:
            process.kill()
            process.join()

    assert reported == [(True, set(), True)] * 2
