"""Stand-ins for a model, and the suites that a replacement store or operation manager must pass."""

import lazy_loader

# The suites import pytest, which a user of the scripted model need not have.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
