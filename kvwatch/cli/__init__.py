"""Thin commands over the agent, the canary and the lab."""

import sys

# httpx imports its own command line where it can, and with it 5 MB of libraries.
sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
