"""The health of this node's GPUs, through NVML."""
