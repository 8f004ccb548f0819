"""What the agent looks at by itself, and the alerts that follow."""
