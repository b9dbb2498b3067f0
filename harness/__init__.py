"""Farhand's host library. `__init__.pyi` lists its exports, and each is imported when it is first used."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__ = [name for name in __all__ if name[0].isupper()]  # `import *` should not bind `agent` or `tools`.
