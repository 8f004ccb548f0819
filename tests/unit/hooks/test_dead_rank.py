"""Real processes, on gloo and shared memory."""

import functools
import os
import signal

import pytest
import torch

from kvwatch.detectors.ledger import rank_vote
from tests.unit.hooks.test_ledger import admit, slots_of, start, steps
from tests.unit.ranks import reports_of

pytestmark = pytest.mark.usefixtures("without_sglang")


def _rank(dying, rank, results):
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
    # Every wait looks for the dead, so a live rank that was taken for one would show.
    monkeypatch.setattr(rank_vote, "_SPIN_S", 0, raising=False)

    work = functools.partial(_rank, dying)
    reported = reports_of(work, tmp_path, monkeypatch, ranks=3, reports=2)

    assert reported == [(True, set(), True)] * 2
