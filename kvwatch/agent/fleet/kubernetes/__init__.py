"""A fleet whose state is in the Kubernetes API: ConfigMaps, Leases and Events."""
