"""The daemon beside each node. It runs without torch or SGLang."""
