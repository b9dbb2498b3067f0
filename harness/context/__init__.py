"""Builds model requests from a session's history, and shrinks that context when needed. No I/O."""
