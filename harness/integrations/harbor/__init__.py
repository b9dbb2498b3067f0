"""Harbor: `--env harness.integrations.harbor:FarhandEnvironment`, and `--agent` with `FarhandAgent`."""

from harness.integrations.harbor.agent import FarhandAgent
from harness.integrations.harbor.environment import FarhandEnvironment

__all__ = ["FarhandAgent", "FarhandEnvironment"]
