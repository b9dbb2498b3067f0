"""Reads Compose files into the description of a group."""
