"""Stand-ins for a model, and the suites that a replacement store or operation manager must pass."""

from importlib import import_module
from typing import TYPE_CHECKING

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
_SUITES = {"ManagerConformance": "managers", "StoreConformance": "stores"}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_SUITES.get(name, 'model')}"), name)
