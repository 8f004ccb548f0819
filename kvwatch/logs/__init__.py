"""Reads logs as operators have them: compressed, re-encoded and wrapped by collectors."""
