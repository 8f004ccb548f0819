"""What the hooks can check on which SGLang. It imports no engine, so the CLI can ask too."""
