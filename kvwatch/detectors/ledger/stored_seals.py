"""Keeps each page's label beside its entry in storage, bound to the bytes that were stored.

An entry with other bytes is treated as a miss and dropped, so the engine computes the right KV.
All of it runs on the engine's storage threads.
"""

import struct
from collections.abc import Sequence

import numpy as np

from kvwatch.core.findings import Kind
from kvwatch.core.reports import FAILED, PASSED, RACED, UNSEALED, Check
from kvwatch.detectors.interface import Int64s, Sink, Storage
from kvwatch.detectors.ledger.host_pages import LABEL_OWNER, HostPages, Labels, is_spoilt
from kvwatch.detectors.ledger.page_table import STRANGER

# Part of each seal's name. Raise it when a seal's bytes, or what they mean, change.
FORMAT = 1
# Engines that store one key at the same moment may differ in its last bits. Each adds a seal.
MOST_SEALS = 4
# The digest of the entry, then its label.
_SEAL = struct.Struct("<8s5i")


def seal(storage: Storage, host: HostPages, keys: Sequence[str], pages: Int64s) -> None:
    """Before the entries are written, so that no reader finds one without."""
    host.keyed(pages, keys)
    labels = host.labels(pages)
    # A serial means nothing to another rank.
    labels[:, LABEL_OWNER] = np.where(labels[:, LABEL_OWNER], STRANGER, 0)
    for key, page, label in zip(keys, pages.tolist(), labels.tolist(), strict=True):
        if storage.has_entry(key):  # the engine leaves it as it is
            continue
        digest = storage.digest(page)
        for number in range(MOST_SEALS):
            storage.create_seal(key, number, _SEAL.pack(digest, *label))
            if (storage.read_seals([key], number)[0] or digest).startswith(digest):
                break


def may_store(host: HostPages, pages: Int64s) -> bool:
    return not is_spoilt(host.labels(pages), host.page_size).any()


def verify(
    storage: Storage,
    host: HostPages,
    keys: Sequence[str],
    pages: Int64s,
    request_id: str,
    sink: Sink,
) -> int:
    """Labels the pages that have been fetched. Returns how many, from the first, may be used."""
    host.keyed(pages, keys)
    labels = np.zeros_like(host.labels(pages))
    entries = zip(keys, pages.tolist(), storage.read_seals(keys, 0), labels, strict=True)
    outcomes = [_read(storage, *entry) for entry in entries]
    host.fetched(pages, labels)
    worst = next(outcome for outcome in (FAILED, RACED, UNSEALED, PASSED) if outcome in outcomes)
    sink.count_checks({Check.STORAGE_SEALS: worst})
    if worst == FAILED:
        sink.report(
            Kind.CHECKSUM_MISMATCH,
            "an entry that was fetched from storage is not what was stored under its key",
            request_id=request_id,
            # As if of one prompt: several would have this node removed for the storage's fault.
            prompt_key=Check.STORAGE_SEALS.value,
            counts={"pages": outcomes.count(FAILED)},
            blocked=sink.blocks,
        )
    wrong = [place for place, outcome in enumerate(outcomes) if outcome in (FAILED, RACED)]
    if not (wrong and sink.blocks):
        return len(keys)
    for place in wrong:
        storage.drop(keys[place], MOST_SEALS)
    return wrong[0]


def _read(storage: Storage, key: str, page: int, first: bytes, label: Labels) -> str:
    """Fills in the `label` if a seal fits. Racing engines may each have stored part of an entry."""
    digest = storage.digest(page)
    for number in range(MOST_SEALS):
        found = storage.read_seals([key], number)[0] if number else first
        if len(found) != _SEAL.size:
            return (UNSEALED, FAILED, RACED)[min(number, 2)]
        if found.startswith(digest):
            label[:] = _SEAL.unpack(found)[1:]
            return PASSED
    return RACED
