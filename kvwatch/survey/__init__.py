"""Learns what engines are and how they are set up, from their API, their hooks or their logs."""
