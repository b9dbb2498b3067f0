"""Neutral types for talking to a model, and one adapter for each wire format."""
