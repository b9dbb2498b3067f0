"""Merges a session's files into the user's folder, and takes them out again."""
