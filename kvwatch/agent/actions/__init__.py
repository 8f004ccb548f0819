"""What the switch does outside the agent: one file for each kind of target."""
