"""From a finding in the spool to a latch, an alert and a stored record."""
