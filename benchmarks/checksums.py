"""The checksum and the scrub, on scattered pages."""

import functools
import zlib

import numpy as np
import torch

from benchmarks.measures import Row, best_of, duration
from benchmarks.pools import LAYERS, PAGE_BYTES, PAGE_SIZE, Buffers
from kvwatch.core.stamp import PromptId
from kvwatch.detectors.handoff.buffers import HandoffBuffers

_LONGEST = 1_048_576


def _scattered(count: int, among: int) -> np.ndarray:
    return 1 + np.random.default_rng(0).permutation(among)[:count]


def _checksum(pool: HandoffBuffers, pages: np.ndarray, *, full: bool) -> int:
    return pool.checksum([pool.kv_span(pages)], PromptId(12345, 1), full=full).wait()


def run(device: torch.device) -> list[Row]:
    return [*_whole_pages(device), _linearity(device)]


def _whole_pages(device: torch.device) -> list[Row]:
    count = 128 if device.type == "cpu" else 1024
    buffers = Buffers(2 * count, device)
    pool, pages = buffers.registered(), _scattered(count, 2 * count)
    size = count * LAYERS * PAGE_BYTES
    source, target = (
        buffers.memory[: size // 8],
        torch.zeros(size // 8, dtype=torch.int64, device=device),
    )
    layers = pool.kv.buffers.matrices(pool.kv.buffers.groups[0])

    def adler() -> None:
        value = 1
        for layer in (matrix.numpy() for matrix in layers if matrix.is_cpu):
            for page in pages:
                value = zlib.adler32(layer[page], value)

    def rate(seconds: float) -> str:
        return f"{size / seconds / 1e9:.1f} GB/s"

    full, sampled, copy, adler32 = best_of(
        5,
        device,
        functools.partial(_checksum, pool, pages, full=True),
        functools.partial(_checksum, pool, pages, full=False),
        lambda: target.copy_(source),
        adler,
    )
    (scrub,) = best_of(3, device, lambda: pool.zero(pages, None))
    if device.type == "cpu":
        baseline = f"`zlib.adler32` {rate(adler32)}; memory copy {rate(copy)}"
        ratio = adler32 / full
        first = Row(
            "Full checksum, one core", rate(full), baseline, f"{ratio:.1f}x", "2.5x", ratio >= 2.5
        )
    else:
        # A copy moves each byte twice.
        share, baseline = copy / 2 / full, f"memory bandwidth {rate(copy / 2)}"
        first = Row("Full checksum, GPU", rate(full), baseline, f"{share:.0%}", "70%", share >= 0.7)
    tokens, saving = f"{count * PAGE_SIZE:,} tokens", full / sampled
    return [
        first,
        Row(
            f"Sampled checksum, {tokens}",
            duration(sampled),
            f"full {duration(full)}",
            f"{saving:.0f}x less",
            "10x",
            saving >= 10,
        ),
        Row(
            f"Scrub, {tokens}",
            duration(scrub),
            f"memory copy {duration(copy)}",
            f"{scrub / copy:.2f}x",
        ),
    ]


def _linearity(device: torch.device) -> Row:
    among = _LONGEST // PAGE_SIZE
    buffers = Buffers(among, device, overlaid=True)
    pool, pages = buffers.registered(), _scattered(among, among)
    # Other pages each time, so that the short one is not read from the processor's cache.
    parts = iter(np.split(pages, 8))
    long, short = best_of(
        7,
        device,
        lambda: _checksum(pool, pages, full=False),
        lambda: _checksum(pool, next(parts), full=False),
    )
    ratio = long / short
    return Row(
        f"Sampled checksum, {_LONGEST:,} tokens",
        duration(long),
        f"an eighth of them {duration(short)}",
        f"{ratio:.1f}x",
        "linear: 8x, or up to 10x",
        ratio <= 10,
    )
