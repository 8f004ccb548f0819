"""Turns problems into PagerDuty incidents, and resolves them."""
