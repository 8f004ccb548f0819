"""The vocabulary that hooks and agent share. Standard library only."""
