"""Under `prefill_complete`, a chunk waits for decode, and the bootstrap thread then queues it."""

import concurrent.futures
import pkgutil
from types import SimpleNamespace

import torch
from sglang.srt.disaggregation.common.utils import FastQueue, TransferKVChunk

from kvwatch.core import stamp as wire
from kvwatch.core.folder import Folder
from kvwatch.engine_hooks.compat import targets
from kvwatch.engine_hooks.plugin import Plugin
from kvwatch.engine_hooks.settings import Settings
from tests.unit.hooks.handoffs import ROW, SESSION, Nodes, Thing, Transfer


def test_a_chunk_that_another_thread_queues_keeps_its_checksum(monkeypatch):
    nodes = Nodes()
    plugin = Plugin(Settings(Folder.from_environment()), nodes.reporter)
    sender = plugin.rank.sender = nodes.sender
    for hook in ("queue_chunk", "take_chunk"):
        owner, _, method = targets.TARGETS[hook].rpartition(".")
        owner = pkgutil.resolve_name(owner)
        monkeypatch.setattr(owner, method, getattr(owner, method))
        assert plugin.attach(hook, owner, method)
    transfer = Transfer(nodes, 8)
    req, room, queue = transfer.prefill_req, transfer.room, FastQueue()
    manager = SimpleNamespace(
        transfer_infos={room: {SESSION: Thing(dst_aux_index=ROW, required_dst_info_num=1)}},
        decode_kv_args_table={SESSION: Thing(dst_attn_tp_size=1)},
        is_mla_backend=False,
        is_hybrid_mla_backend=False,
        attn_tp_size=1,
        kv_args=Thing(kv_data_ptrs=[1]),
    )

    def work():
        sender.pages_sending(manager, SESSION, queue.get().prefill_kv_indices, transfer.target)
        sender.pages_sent()
        sender.row_sending(manager, SESSION, 0, ROW)

    req.disagg_kv_sender = Thing(aux_index=0, bootstrap_room=room, curr_idx=2)
    sender.sender_created(req)
    sender.chunk_prepared(req.disagg_kv_sender, True)
    chunk = TransferKVChunk(room, transfer.source, slice(0, 2), True, 0, None)
    with concurrent.futures.ThreadPoolExecutor(1) as other_thread:
        other_thread.submit(queue.put, chunk).result()
        other_thread.submit(work).result()

    stamp = wire.decode(room, nodes.prefill_rows[0, 1:].to(torch.int64).tolist())
    assert (stamp.tokens, stamp.unhashed, stamp.kv is not None) == (8, None, True)
