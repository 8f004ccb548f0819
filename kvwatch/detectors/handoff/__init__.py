"""Compares what prefill sent with what decode reserved and received."""
