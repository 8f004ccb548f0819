"""Engines and routers from outside: their APIs, their logs and their hooks' reports."""
