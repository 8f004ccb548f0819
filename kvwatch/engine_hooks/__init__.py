"""What runs inside an engine. Only the adapters here touch an engine's objects."""
