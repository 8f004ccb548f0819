"""Shares the switch among the agents of one deployment."""
