"""Inspect AI: `Task(..., sandbox="farhand")`. Inspect imports this package by its entry point."""

from harness.integrations.inspect.config import FarhandConfig
from harness.integrations.inspect.environment import InspectEnvironment

__all__ = ["FarhandConfig", "InspectEnvironment"]
