"""What the agent knows of engines, from their hooks and over HTTP."""
