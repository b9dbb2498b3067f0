"""Neutral types for talking to a model, and one adapter for each wire format."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from harness.llm.gate import RateGate
    from harness.llm.open import open_adapter

__all__ = ["RateGate", "open_adapter"]

# Whoever only reads a stored session needs the types, and should not pay for the adapters.
_MODULES = {"RateGate": "gate", "open_adapter": "open"}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
