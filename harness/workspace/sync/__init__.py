"""Moves files between a running sandbox and the stored checkpoints. Importing its modules loads gRPC."""
