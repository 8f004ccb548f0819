"""Thin commands over the agent, the canary and the lab."""
