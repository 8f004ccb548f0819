"""kvwatch stops an LLM inference engine from serving one customer's KV cache to another."""

__version__ = "0.1.0"
