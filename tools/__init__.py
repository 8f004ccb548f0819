"""Programs for working on kvwatch."""
