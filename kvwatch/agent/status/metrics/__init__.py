"""Prometheus metrics, one file for each topic."""
