"""Logs, and OpenTelemetry. Nothing is sent unless the standard variables ask for it."""
