"""Starts a sandbox that belongs to no session."""

import asyncio
import tempfile
from typing import Unpack

from farhand.display import terminal
from farhand.options.groups import WorkspaceOptions
from farhand.options.settings import with_settings
from harness.errors import UsageError
from harness.sandbox import Hooks, Sandbox, SandboxOptions, SandboxSpec


async def create_sandbox(flags: WorkspaceOptions, hooks: Hooks, **more: Unpack[SandboxOptions]) -> Sandbox:
    """It gets a folder only if the flags themselves ask for one. The caller destroys or detaches it."""
    options = with_settings(flags)
    spec = SandboxSpec.of(options.sandbox_spec(), **more)
    if not (flags.workspace or flags.mount or flags.include or flags.setup):
        return await Sandbox.create(spec, hooks=hooks)
    if spec.engine == "host":
        raise UsageError(
            "The host engine sees this machine's files as they are. Name a folder with --workdir."
        )

    from harness.workspace import Workspace, survey
    from harness.workspace.setup import prepare

    wanted = options.workspace_spec()
    found = await asyncio.to_thread(survey, wanted)
    for notice in found.notices:
        terminal.note(notice)
    spec, setup = await prepare(spec, wanted, options.setup, hooks=hooks)
    box = await Sandbox.create(spec, hooks=hooks)
    try:
        with tempfile.TemporaryDirectory(prefix="farhand-copy-", ignore_cleanup_errors=True) as folder:
            workspace = await asyncio.to_thread(Workspace.create, folder, found)
            await workspace.copy_in(box, setup=setup)
    except BaseException:
        await box.destroy()
        raise
    return box
