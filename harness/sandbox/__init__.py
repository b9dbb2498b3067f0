"""Sandboxes: start one on an engine, run commands in it, and move files in and out."""

from typing import TYPE_CHECKING

from harness.lazy import exporter

if TYPE_CHECKING:
    from harness.sandbox.commands import CommandOptions, Completed
    from harness.sandbox.endpoint import Endpoint, serve_endpoint
    from harness.sandbox.engine import SandboxInfo
    from harness.sandbox.errors import (
        ArchitectureError,
        ConflictError,
        EngineError,
        EngineUnavailableError,
        ExpiredError,
        OperationError,
        OperationInterruptedError,
        SandboxError,
        SandboxLostError,
        StartError,
    )
    from harness.sandbox.inventory import list_sandboxes, prune_sandboxes, remove_sandbox
    from harness.sandbox.process import Process
    from harness.sandbox.sandbox import Hooks, Sandbox
    from harness.sandbox.snapshots import remove_snapshot, snapshot_sandbox
    from harness.sandbox.spec import Mount, SandboxOptions, SandboxSpec
    from harness.sandbox.sync import SyncProcess, SyncSandbox
    from harness.sandbox.transfer import BadContentError, Picture, TooLargeError

__all__ = [
    "ArchitectureError",
    "BadContentError",
    "CommandOptions",
    "Completed",
    "ConflictError",
    "Endpoint",
    "EngineError",
    "EngineUnavailableError",
    "ExpiredError",
    "Hooks",
    "Mount",
    "OperationError",
    "OperationInterruptedError",
    "Picture",
    "Process",
    "Sandbox",
    "SandboxError",
    "SandboxInfo",
    "SandboxLostError",
    "SandboxOptions",
    "SandboxSpec",
    "StartError",
    "SyncProcess",
    "SyncSandbox",
    "TooLargeError",
    "list_sandboxes",
    "prune_sandboxes",
    "remove_sandbox",
    "remove_snapshot",
    "serve_endpoint",
    "snapshot_sandbox",
]

# Whoever only reads a spec or lists sandboxes should not pay for gRPC.
_MODULES = {
    "ArchitectureError": "errors",
    "BadContentError": "transfer",
    "CommandOptions": "commands",
    "Completed": "commands",
    "ConflictError": "errors",
    "Endpoint": "endpoint",
    "EngineError": "errors",
    "EngineUnavailableError": "errors",
    "ExpiredError": "errors",
    "Hooks": "sandbox",
    "Mount": "spec",
    "OperationError": "errors",
    "OperationInterruptedError": "errors",
    "Picture": "transfer",
    "Process": "process",
    "Sandbox": "sandbox",
    "SandboxError": "errors",
    "SandboxInfo": "engine",
    "SandboxLostError": "errors",
    "SandboxOptions": "spec",
    "SandboxSpec": "spec",
    "StartError": "errors",
    "SyncProcess": "sync",
    "SyncSandbox": "sync",
    "TooLargeError": "transfer",
    "list_sandboxes": "inventory",
    "prune_sandboxes": "inventory",
    "remove_sandbox": "inventory",
    "remove_snapshot": "snapshots",
    "serve_endpoint": "endpoint",
    "snapshot_sandbox": "snapshots",
}

if not TYPE_CHECKING:
    __getattr__ = exporter(__name__, _MODULES)
