"""Marked long prompts that find a leak from outside the engine."""
