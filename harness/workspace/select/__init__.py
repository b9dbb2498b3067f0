"""Decides which files belong in a workspace: what is copied in, and what counts as work."""
