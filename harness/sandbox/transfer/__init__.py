"""Moves files, folders and pictures between the host and a sandbox, trusting nothing that comes out."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
