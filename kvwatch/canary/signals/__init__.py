"""One file for each way in which a probe can show a leak."""
