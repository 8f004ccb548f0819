"""The latches, and the two files that keep them."""
