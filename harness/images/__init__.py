"""Builds what `images/` describes: the agent's runtime, and images to work in.

Every function blocks, takes a `docker.APIClient`, and may be called by many threads and processes at once.
"""

import lazy_loader

# Most programs need a path or an error from here, and build nothing.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
