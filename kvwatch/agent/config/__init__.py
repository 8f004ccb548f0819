"""The settings: their sources, their sections and their kinds of value."""
