"""The places below the device in which the lab's engines can keep KV."""

import json
from collections.abc import Collection
from enum import Enum
from pathlib import Path

from kvwatch.core.messages import InputError
from kvwatch.lab.process import HOST, free_port

_STORE_BYTES = 256 << 20


class Tier(str, Enum):
    # HiCache.
    HOST = "host"
    # Its storage.
    FILE = "file"
    MOONCAKE = "mooncake"
    # Decode stores what it generates.
    OFFLOAD = "offload"
    # Every handoff lands in decode's host memory.
    HOST_RECEIVE = "host-receive"


def check(tiers: Collection[Tier], *, single_node: bool) -> None:
    storages = {Tier.FILE, Tier.MOONCAKE}.intersection(tiers)
    if len(storages) > 1:
        raise InputError("an engine has one storage: choose --tier file or --tier mooncake")
    if storages and Tier.HOST not in tiers:
        raise InputError("storage lies behind HiCache: add --tier host")
    if Tier.OFFLOAD in tiers and not storages:
        raise InputError("decode offloads to storage: add --tier host --tier file")
    if single_node and {Tier.OFFLOAD, Tier.HOST_RECEIVE}.intersection(tiers):
        raise InputError("only a decode node offloads or receives: leave out --single-node")


def flags(tiers: Collection[Tier], role: str, folder: Path, store_port: int) -> list[str]:
    is_decode, found = role == "decode", []
    # SGLang offloads and speculates only without a prefix cache on decode.
    if Tier.HOST in tiers and not (is_decode and Tier.OFFLOAD in tiers):
        found += ["--enable-hierarchical-cache"]
        found += ["--disaggregation-decode-enable-radix-cache"] * is_decode
    if is_decode and Tier.OFFLOAD in tiers:
        found += ["--disaggregation-decode-enable-offload-kvcache"]
    if is_decode and Tier.HOST_RECEIVE in tiers:
        found += ["--disaggregation-decode-host-receive-threshold=0"]
    config: dict[str, object] = {"prefetch_threshold": 16}
    if Tier.FILE in tiers:
        config["file_storage_path"] = str(folder / "storage")
    elif Tier.MOONCAKE in tiers:
        config |= {"master_server_address": f"{HOST}:{store_port}", "local_hostname": HOST}
        config |= {"metadata_server": "P2PHANDSHAKE", "protocol": "tcp", "check_server": False}
        config["global_segment_size"] = _STORE_BYTES
    for storage in {Tier.FILE, Tier.MOONCAKE}.intersection(tiers):
        found += [f"--hicache-storage-backend={storage.value}"]
        found += [f"--hicache-storage-backend-extra-config={json.dumps(config)}"]
        found += ["--hicache-storage-prefetch-policy=wait_complete"]
    layout = "page_first_direct" if Tier.MOONCAKE in tiers else "layer_first"
    return [*found, "--hicache-io-backend=direct", f"--hicache-mem-layout={layout}"]


def store_command(python: Path, port: int) -> list[str | Path]:
    """Mooncake's master, which comes with its package."""
    (master,) = python.parents[1].glob("lib/*/site-packages/mooncake/mooncake_master")
    addresses = (f"--rpc_address={HOST}", f"--rpc_port={port}", f"--metrics_port={free_port()}")
    return [master, *addresses]
