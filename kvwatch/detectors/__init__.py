"""Every check. It knows no engine: `interface` has what an adapter must supply."""
