"""When the canary runs, within its budget, and what it reports."""
