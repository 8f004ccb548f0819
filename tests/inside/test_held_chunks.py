"""Under `prefill_complete`, a chunk waits for decode, and the bootstrap thread then queues it."""

import concurrent.futures
import pkgutil

import torch
from sglang.srt.disaggregation.common.utils import FastQueue, TransferKVChunk

from kvwatch.core import stamp as wire
from kvwatch.core.folder import Folder
from kvwatch.engine_hooks.runtime.settings import Settings
from kvwatch.engine_hooks.sglang import plugin, targets
from tests.unit.hooks.handoffs import ROW, SESSION, Manager, Nodes, Thing, Transfer


def test_a_chunk_that_another_thread_queues_keeps_its_checksum(monkeypatch):
    nodes = Nodes()
    hooks = plugin.build(Settings(Folder.from_environment()), nodes.reporter).dispatcher
    hooks.add(sender := nodes.sender)
    for hook in ("queue_chunk", "take_chunk"):
        owner, _, method = targets.HOOKS[hook].target.rpartition(".")
        owner = pkgutil.resolve_name(owner)
        monkeypatch.setattr(owner, method, getattr(owner, method))
        assert targets.wrap(owner, method, hooks.wrapper(hook))
    transfer = Transfer(nodes, 8)
    req, room, queue = transfer.prefill_req, transfer.room, FastQueue()
    manager = Manager(
        transfer_infos={room: {SESSION: Thing(dst_aux_index=ROW, required_dst_info_num=1)}},
        decode_kv_args_table={SESSION: Thing(dst_attn_tp_size=1)},
        is_mla_backend=False,
        is_hybrid_mla_backend=False,
        attn_tp_size=1,
        attn_cp_size=1,
        pp_size=1,
        kv_args=Thing(kv_data_ptrs=[1]),
    )

    def work():
        sender.before_send_pages(manager, SESSION, queue.get().prefill_kv_indices, transfer.target)
        sender.after_send_pages()
        sender.before_send_row(manager, Thing(mooncake_session_id=SESSION, dst_aux_index=ROW), 0)

    req.disagg_kv_sender = Thing(aux_index=0, bootstrap_room=room, curr_idx=2)
    sender.after_create_sender(None, None, req)
    sender.after_prepare_chunk((None, None, True, False), req.disagg_kv_sender)
    chunk = TransferKVChunk(room, transfer.source, slice(0, 2), True, 0, None)
    with concurrent.futures.ThreadPoolExecutor(1) as other_thread:
        other_thread.submit(queue.put, chunk).result()
        other_thread.submit(work).result()

    stamp = wire.decode(room, nodes.prefill_rows[0, 1:].to(torch.int64).tolist())
    assert (stamp.tokens, stamp.unhashed, stamp.kv is not None) == (8, None, True)
