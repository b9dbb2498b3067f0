"""Neutral types for talking to a model, and one adapter for each wire format."""

import lazy_loader

# Whoever only reads a stored session needs the types, and should not pay for the adapters.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
