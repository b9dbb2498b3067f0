"""Farhand's host library. Each name is imported when it is first used."""

from typing import TYPE_CHECKING

from harness.lazy import exporter

if TYPE_CHECKING:
    from harness.agent.agent import Agent as Agent
    from harness.agent.outcome import Outcome as Outcome
    from harness.agent.sessions import Sessions as Sessions
    from harness.errors import HarnessError as HarnessError
    from harness.errors import UsageError as UsageError
    from harness.sandbox import Completed as Completed
    from harness.sandbox import Hooks as Hooks
    from harness.sandbox import Mount as Mount
    from harness.sandbox import Sandbox as Sandbox
    from harness.sandbox import SandboxSpec as SandboxSpec
    from harness.sandbox.pool import SandboxPool as SandboxPool
    from harness.sandbox.sync import SyncSandbox as SyncSandbox
    from harness.workspace import WorkspaceSpec as WorkspaceSpec

_MODULES = {
    "Agent": "agent.agent",
    "Completed": "sandbox",
    "HarnessError": "errors",
    "Hooks": "sandbox",
    "Mount": "sandbox",
    "Outcome": "agent.outcome",
    "Sandbox": "sandbox",
    "SandboxPool": "sandbox.pool",
    "SandboxSpec": "sandbox",
    "Sessions": "agent.sessions",
    "SyncSandbox": "sandbox.sync",
    "UsageError": "errors",
    "WorkspaceSpec": "workspace",
}

__all__ = list(_MODULES)

if not TYPE_CHECKING:
    __getattr__ = exporter(__name__, _MODULES)
