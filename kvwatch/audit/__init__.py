"""Finds, in request logs, the responses that may have held another request's data."""
