"""Reaches the servers in a sandbox: single connections, forwarded ports, and which ports listen."""

from harness.sandbox.ports.connection import PortConnection
from harness.sandbox.ports.forward import ForwardedPort

__all__ = ["ForwardedPort", "PortConnection"]
