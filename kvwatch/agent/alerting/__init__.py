"""Which alerts are open, how they reach PagerDuty, and what comes back."""
