"""The tools that a model can call. Each translates a call into sandbox operations, and does no I/O."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
