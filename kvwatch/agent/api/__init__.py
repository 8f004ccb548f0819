"""The agent's HTTP API."""

from kvwatch.agent.api.app import create_app

__all__ = ["create_app"]
