"""Lets a sandbox with no network reach the hosts that its user named, through a proxy on the host."""

import lazy_loader

# A spec needs only the allowlist, and should not load gRPC.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
