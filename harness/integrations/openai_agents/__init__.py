"""The OpenAI Agents SDK: `SandboxRunConfig(client=FarhandSandboxClient())`."""

from harness.integrations.openai_agents.client import FarhandSandboxClient
from harness.integrations.openai_agents.session import FarhandSandboxSession, FarhandSandboxSessionState

__all__ = ["FarhandSandboxClient", "FarhandSandboxSession", "FarhandSandboxSessionState"]
