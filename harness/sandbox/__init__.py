"""Sandboxes: start one on an engine, run commands in it, and move files in and out."""

from typing import TYPE_CHECKING

from harness.lazy import exporter

if TYPE_CHECKING:
    from harness.sandbox.commands import CommandOptions as CommandOptions
    from harness.sandbox.commands import Completed as Completed
    from harness.sandbox.engine import SandboxInfo as SandboxInfo
    from harness.sandbox.errors import ArchitectureError as ArchitectureError
    from harness.sandbox.errors import ConflictError as ConflictError
    from harness.sandbox.errors import EngineError as EngineError
    from harness.sandbox.errors import EngineUnavailableError as EngineUnavailableError
    from harness.sandbox.errors import ExpiredError as ExpiredError
    from harness.sandbox.errors import OperationError as OperationError
    from harness.sandbox.errors import OperationInterruptedError as OperationInterruptedError
    from harness.sandbox.errors import SandboxError as SandboxError
    from harness.sandbox.errors import SandboxLostError as SandboxLostError
    from harness.sandbox.errors import SandboxUnreachableError as SandboxUnreachableError
    from harness.sandbox.errors import StartError as StartError
    from harness.sandbox.inventory import list_sandboxes as list_sandboxes
    from harness.sandbox.inventory import prune_sandboxes as prune_sandboxes
    from harness.sandbox.inventory import remove_sandbox as remove_sandbox
    from harness.sandbox.process import Process as Process
    from harness.sandbox.sandbox import Hooks as Hooks
    from harness.sandbox.sandbox import Sandbox as Sandbox
    from harness.sandbox.snapshots import remove_snapshot as remove_snapshot
    from harness.sandbox.snapshots import snapshot_sandbox as snapshot_sandbox
    from harness.sandbox.spec import Mount as Mount
    from harness.sandbox.spec import SandboxOptions as SandboxOptions
    from harness.sandbox.spec import SandboxSpec as SandboxSpec
    from harness.sandbox.sync import SyncProcess as SyncProcess
    from harness.sandbox.sync import SyncSandbox as SyncSandbox
    from harness.sandbox.transfer import BadContentError as BadContentError
    from harness.sandbox.transfer import Picture as Picture
    from harness.sandbox.transfer import TooLargeError as TooLargeError
    from harness.sandbox.transport.endpoint import Endpoint as Endpoint
    from harness.sandbox.transport.endpoint import serve_endpoint as serve_endpoint

# Whoever only reads a spec or lists sandboxes should not pay for gRPC.
_MODULES = {
    "ArchitectureError": "errors",
    "BadContentError": "transfer",
    "CommandOptions": "commands",
    "Completed": "commands",
    "ConflictError": "errors",
    "Endpoint": "transport.endpoint",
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
    "SandboxUnreachableError": "errors",
    "StartError": "errors",
    "SyncProcess": "sync",
    "SyncSandbox": "sync",
    "TooLargeError": "transfer",
    "list_sandboxes": "inventory",
    "prune_sandboxes": "inventory",
    "remove_sandbox": "inventory",
    "remove_snapshot": "snapshots",
    "serve_endpoint": "transport.endpoint",
    "snapshot_sandbox": "snapshots",
}

__all__ = list(_MODULES)

if not TYPE_CHECKING:
    __getattr__ = exporter(__name__, _MODULES)
