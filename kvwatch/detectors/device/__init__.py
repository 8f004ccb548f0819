"""Reads and hashes KV pages where they lie, on a CPU or a GPU."""
