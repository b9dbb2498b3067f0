"""Lets a sandbox with no network reach the hosts that its user named, through a proxy on the host."""

from harness.sandbox.egress.allowlist import Allowlist
from harness.sandbox.egress.carrier import Egress
from harness.sandbox.egress.gate import Ask, OnRefused, Resolve

__all__ = ["Allowlist", "Ask", "Egress", "OnRefused", "Resolve"]
