"""The agent's records, and the decisions that need nothing else."""
