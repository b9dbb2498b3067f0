"""The project's files: copied into a sandbox, checkpointed on the host, and merged back."""

import lazy_loader

# Whoever only reads a spec should not pay for applying and delivering.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
