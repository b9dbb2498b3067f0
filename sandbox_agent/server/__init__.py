"""Serves gRPC inside the sandbox: sockets, streams, authentication and the lease."""
