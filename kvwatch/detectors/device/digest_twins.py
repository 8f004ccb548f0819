"""Digests on a CPU. Its tensors are used through numpy, whose calls cost a fraction of torch's."""

import numpy as np
import torch

from kvwatch.detectors.device.layout import Layout, Taps, Terms, fold, keys, word_keys
from kvwatch.detectors.interface import Int64s

# What is gathered at a time stays in a core's cache.
_GATHER_WORDS = 48 << 10
# From this size on, a page is summed faster where it lies.
_IN_PLACE_WORDS = 4 << 10


def digests(taps: Taps, pages: torch.Tensor, sample: int) -> torch.Tensor:
    return torch.from_numpy(_sampled(taps, pages.numpy(), sample))


def add_sampled(taps: Taps, terms: Terms, sample: int) -> None:
    job = terms.job.numpy()
    _add(job, terms, _sampled(taps, job[terms.first : terms.first + terms.count], sample))


def add_whole(layouts: list[Layout], terms: Terms) -> None:
    job = terms.job.numpy()
    pages, found = job[terms.first : terms.first + terms.count], np.zeros(terms.count, np.int64)
    for group in layouts:
        weights = word_keys(np.arange(group.page_words))
        for matrix, key in zip(group.matrices, group.buffer_keys.tolist(), strict=True):
            found += fold(_whole(matrix, pages, weights)) * (key if terms.is_keyed else 1)
    _add(job, terms, found)


def zero(layouts: list[Layout], pages: torch.Tensor) -> None:
    ids = pages.numpy()
    for matrix in (matrix for group in layouts for matrix in group.matrices):
        matrix.numpy()[ids] = 0


def _add(job: Int64s, terms: Terms, found: Int64s) -> None:
    places = job[terms.first + terms.count :][: terms.count]
    job[:1] += (found + terms.is_keyed).dot(keys(places, terms.seed))


def _sampled(taps: Taps, pages: Int64s, sample: int) -> Int64s:
    places, weights = taps.read(sample)
    if len(pages) > 1 and len(pages) * places.size > _GATHER_WORDS:
        depth = max(1, _GATHER_WORDS // places.size)
        parts = (pages[at : at + depth] for at in range(0, len(pages), depth))
        return np.concatenate([_sampled(taps, part, sample) for part in parts])
    # One loop over all of them has many cache misses under way at once.
    terms = taps.words.numpy().take(places + pages[:, None, None] * taps.table[1]) * weights
    sums = terms[:, 0] if len(places) == 1 else terms.sum(1)
    found: Int64s = fold(sums).dot(taps.table[3])
    return found


def _whole(matrix: torch.Tensor, pages: Int64s, weights: Int64s) -> Int64s:
    if len(weights) >= _IN_PLACE_WORDS:
        rows = matrix.numpy()
        return np.array([rows[page].dot(weights) for page in pages.tolist()], dtype=np.int64)
    parts = torch.split(torch.from_numpy(pages), _GATHER_WORDS // len(weights))
    sums = [np.einsum("ij,j", matrix.index_select(0, part).numpy(), weights) for part in parts]
    return np.concatenate(sums)
