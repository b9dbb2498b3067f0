"""The Kubernetes engine: one pod for each sandbox, reached through the API server's `exec`."""
