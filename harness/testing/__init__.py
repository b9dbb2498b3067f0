"""Stand-ins for a model, and the suites that a replacement store or operation manager must pass."""

from typing import TYPE_CHECKING

from harness.lazy import exporter

if TYPE_CHECKING:
    from harness.testing.managers import ManagerConformance
    from harness.testing.model import Reply, Script, ScriptedModel, bash, call, reply
    from harness.testing.stores import StoreConformance

__all__ = [
    "ManagerConformance",
    "Reply",
    "Script",
    "ScriptedModel",
    "StoreConformance",
    "bash",
    "call",
    "reply",
]

# The suites import pytest, which a user of the scripted model need not have.
_MODULES = dict.fromkeys(__all__, "model") | {"ManagerConformance": "managers", "StoreConformance": "stores"}

if not TYPE_CHECKING:
    __getattr__ = exporter(__name__, _MODULES)
