"""What a person asks for, where that takes several steps."""
