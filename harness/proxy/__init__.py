"""The proxy operation manager: runs operations in a sandbox, over connections that may drop."""

from harness.proxy.errors import (
    AuthenticationError,
    ProtocolError,
    ProxyClosedError,
    ProxyError,
    SandboxGoneError,
    SandboxSilentError,
    TransferError,
)
from harness.proxy.manager import ProxyManager

__all__ = [
    "AuthenticationError",
    "ProtocolError",
    "ProxyClosedError",
    "ProxyError",
    "ProxyManager",
    "SandboxGoneError",
    "SandboxSilentError",
    "TransferError",
]
