"""Neutral types for talking to a model, and one adapter for each wire format."""

from typing import TYPE_CHECKING

from harness.lazy import exporter

if TYPE_CHECKING:
    from harness.llm.gate import RateGate
    from harness.llm.open import open_adapter

__all__ = ["RateGate", "open_adapter"]

# Whoever only reads a stored session needs the types, and should not pay for the adapters.
_MODULES = {"RateGate": "gate", "open_adapter": "open"}

if not TYPE_CHECKING:
    __getattr__ = exporter(__name__, _MODULES)
