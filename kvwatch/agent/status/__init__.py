"""What people read: the status, the metrics, findings and an incident's report."""
