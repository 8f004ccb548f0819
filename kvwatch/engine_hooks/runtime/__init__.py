"""What any engine's plugin needs."""
