"""Makes a sandbox's spec fit a workspace, and caches what a setup command installs."""

import os
import tempfile
from pathlib import Path
from typing import NamedTuple

from anyio import to_thread

from harness.home import state_folder
from harness.sandbox import Hooks, Mount, Sandbox, SandboxSpec, transfer
from harness.sandbox.snapshots import snapshots_for
from harness.workspace import delivery, rules
from harness.workspace.foreign import Foreign
from harness.workspace.layout import Layout
from harness.workspace.setup_cache import Recipe
from harness.workspace.spec import WorkspaceSpec
from harness.workspace.survey import Survey, survey
from harness.workspace.workspace import Workspace


class Prepared(NamedTuple):
    sandbox: SandboxSpec
    """What to start."""
    setup: str | None
    """The command, if it could not be cached. Hand it to `Workspace.copy_in` or `restore`."""


async def prepare(
    sandbox: SandboxSpec, workspace: WorkspaceSpec, command: str | None = None, *, hooks: Hooks | None = None
) -> Prepared:
    """Gives the sandbox its workdir and mounts, and an image in which `command` has run."""
    sandbox = SandboxSpec.of(sandbox, workdir=workspace.workdir)
    if workspace.mode == "mount":
        mounts = _mounts(await to_thread.run_sync(survey, workspace))
        return Prepared(SandboxSpec.of(sandbox, mounts=[*sandbox.mounts, *mounts]), command)
    if not command or (snapshots := snapshots_for(sandbox)) is None:
        return Prepared(sandbox, command)
    found = await to_thread.run_sync(survey, workspace)
    recipe = await to_thread.run_sync(Recipe, sandbox, found, command)
    async with recipe.taking_turns():
        image = await to_thread.run_sync(recipe.cached_name, await snapshots.image_id(sandbox.image))
        if not image or not await snapshots.image_id(image):
            async with Sandbox.open(SandboxSpec.of(sandbox, keep=False), hooks=hooks) as box:
                edited = await _set_up(box, found, command)
                # Asked for again, since a missing image is pulled when its sandbox starts.
                base_id = await snapshots.image_id(sandbox.image)
                image = await box.snapshot(await to_thread.run_sync(recipe.new_name, base_id, edited))
    return Prepared(sandbox.model_copy(update={"image": image}), None)


def _mounts(found: Survey) -> list[Mount]:
    """Whoever can write to a `.git` can make the host's git run anything."""
    source, workdir = found.spec.source or "", found.spec.workdir
    guarded = [name for name in found.git_folders if os.path.exists(f"{source}/{name}")]
    return [Mount(source, workdir), *(Mount(f"{source}/{n}", f"{workdir}/{n}", True) for n in guarded)]


async def _set_up(box: Sandbox, found: Survey, command: str) -> set[bytes]:
    """Leaves in the sandbox what the command made, and of the project only the files that it edited."""
    workdir = found.spec.workdir
    if not found.spec.from_host:
        await delivery.take_as_it_stands(box, found.spec)
        await delivery.run_setup(box, workdir, command)
        return set()
    with tempfile.TemporaryDirectory(prefix="tmp_", dir=state_folder()) as scratch:
        workspace = await to_thread.run_sync(Workspace.create, Path(scratch, "workspace"), found)
        await workspace.copy_in(box, setup=command)
        edited = Foreign.load(Layout(workspace.folder).foreign).untouched & found.files.keys()
    await delivery.remove(box, workdir, [*(found.files.keys() - edited), *found.git_folders])
    in_use = rules.folders_of(await transfer.list_files(box, workdir, mark_unreadable=True))
    await delivery.remove(box, workdir, rules.folders_of(found.files) - in_use)
    return edited
