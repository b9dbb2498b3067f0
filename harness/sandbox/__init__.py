"""Sandboxes: start one on an engine, run commands in it, and move files in and out."""

import lazy_loader

# Whoever only reads a spec or lists sandboxes should not pay for gRPC.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
