"""Lets a sandbox with no network reach the hosts that its user named, through a proxy on the host."""

from typing import TYPE_CHECKING

from harness.lazy import exporter

if TYPE_CHECKING:
    from harness.sandbox.egress.allowlist import Allowlist as Allowlist
    from harness.sandbox.egress.carrier import Egress as Egress
    from harness.sandbox.egress.gate import Ask as Ask
    from harness.sandbox.egress.gate import OnRefused as OnRefused
    from harness.sandbox.egress.gate import Resolve as Resolve

# A spec needs only the allowlist, and should not load gRPC.
_MODULES = {
    "Allowlist": "allowlist",
    "Ask": "gate",
    "Egress": "carrier",
    "OnRefused": "gate",
    "Resolve": "gate",
}

__all__ = list(_MODULES)

if not TYPE_CHECKING:
    __getattr__ = exporter(__name__, _MODULES)
