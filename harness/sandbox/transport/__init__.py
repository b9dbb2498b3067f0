"""Carries operations from the host to a sandbox: routes to its socket, and calls that can be awaited."""
