"""Judges whether a deployment is safe to serve from: one file a check."""
