"""Keeps each page's label beside its entry in storage, bound to the bytes that were stored.

An entry with other bytes is treated as a miss and dropped, so the engine computes the right KV.
All of it runs on the engine's storage threads.
"""

import contextlib
import struct
from collections.abc import Sequence

import numpy as np

from kvwatch.core.findings import Kind
from kvwatch.core.reports import FAILED, PASSED, RACED, UNSEALED, Check
from kvwatch.detectors.interface import Int64s, Sink, Storage
from kvwatch.detectors.ledger.host_pages import (
    LABEL_OWNER,
    LABEL_SEAL,
    HostPages,
    Labels,
    is_spoilt,
)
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
        own = _SEAL.pack(storage.digest(page), *label)
        for number in range(MOST_SEALS):
            storage.create_seal(key, number, own)
            if storage.read_seals([key], number)[0] in (own, b""):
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
    entries = zip(pages.tolist(), _seals_of(storage, keys), labels, strict=True)
    outcomes = [_match(storage.digest(page), seals, label) for page, seals, label in entries]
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
        with contextlib.suppress(OSError):  # what cannot be deleted is refused at each fetch
            storage.drop(keys[place], MOST_SEALS)
    return wrong[0]


def _seals_of(storage: Storage, keys: Sequence[str]) -> list[list[bytes]]:
    seals: dict[str, list[bytes]] = {key: [] for key in keys}
    for number in range(MOST_SEALS):
        if not (asked := [key for key in seals if len(seals[key]) == number]):
            break
        for key, found in zip(asked, storage.read_seals(asked, number), strict=True):
            if len(found) == _SEAL.size:
                seals[key].append(found)
    return [seals[key] for key in keys]


def _match(digest: bytes, seals: list[bytes], label: Labels) -> str:
    """Fills in the `label` if a seal fits. Racing engines may each have stored part of an entry."""
    fitting = [_SEAL.unpack(found)[1:] for found in seals if found.startswith(digest)]
    if not fitting:
        return (UNSEALED, FAILED, RACED)[min(len(seals), 2)]
    label[:] = fitting[0]
    # Their bytes differ only where the digest does not read, and the entry may have either's.
    if len({fields[LABEL_SEAL] for fields in fitting}) > 1:
        label[LABEL_SEAL] = 0
    return PASSED
