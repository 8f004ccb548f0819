"""Ways to show that the host does not wait for a GPU."""

import contextlib

import torch

# About a second of one GPU thread.
LONG_KERNEL_CYCLES = 2 * 10**9


@contextlib.contextmanager
def synchronising_is_an_error():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
