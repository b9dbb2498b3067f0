"""Puts a session together: a store, a model, tools, a workspace and a sandbox."""
