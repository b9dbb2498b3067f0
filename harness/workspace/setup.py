"""Makes a sandbox's spec fit a workspace, and caches what a setup command installs."""

import fcntl
import hashlib
import os
import re
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NamedTuple

import anyio
from anyio import to_thread

from harness.home import state_folder
from harness.sandbox import Hooks, Mount, Sandbox, SandboxSpec, transfer
from harness.sandbox.snapshots import snapshots_for
from harness.workspace import delivery, rules
from harness.workspace.spec import WorkspaceSpec
from harness.workspace.survey import Survey, survey
from harness.workspace.workspace import Workspace

_LOCK_FILE = (
    rb"(?s)(.*/)?(.*[.-]lock(b|file|\.json|\.ya?ml|\.toml)?|pylock.*\.toml|.*(requirements|constraints).*\.(txt|in)"
    rb"|pyproject\.toml|setup\.(py|cfg)|Pipfile|environment\.ya?ml|pixi\.toml|package\.json"
    rb"|npm-shrinkwrap\.json|pnpm-workspace\.yaml|Cargo\.toml|go\.(mod|sum|work)|Gemfile|.*\.gemspec"
    rb"|composer\.json|pom\.xml|.*\.gradle(\.kts)?|libs\.versions\.toml|mix\.exs|.*\.csproj"
    rb"|Package\.resolved|pubspec\.yaml|\.tool-versions|\.python-version|\.nvmrc)"
)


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
    recipe = await to_thread.run_sync(_recipe, sandbox, found, command)

    async def cached_name() -> str:
        # Asked for again after the sandbox has started, since that is when a missing image is pulled.
        return delivery.SETUP_IMAGE + _digest(recipe, await snapshots.image_id(sandbox.image))

    async with _taking_turns(_digest(recipe, sandbox.image)):
        if not await snapshots.image_id(image := await cached_name()):
            async with Sandbox.open(SandboxSpec.of(sandbox, keep=False), hooks=hooks) as box:
                await _set_up(box, found, command)
                image = await box.snapshot(await cached_name())
    return Prepared(sandbox.model_copy(update={"image": image}), None)


def _mounts(found: Survey) -> list[Mount]:
    """Whoever can write to a `.git` can make the host's git run anything."""
    source, workdir = found.spec.source or "", found.spec.workdir
    guarded = [name for name in found.git_folders if os.path.exists(f"{source}/{name}")]
    return [Mount(source, workdir), *(Mount(f"{source}/{n}", f"{workdir}/{n}", True) for n in guarded)]


def _recipe(sandbox: SandboxSpec, found: Survey, command: str) -> str:
    """A digest of all that decides what setup makes, but for the image."""
    source = os.fsencode(found.spec.source or "") if found.spec.from_host else b""
    # A script that the command names counts like a lock file.
    words = {os.path.normpath(word) for word in re.findall(rb"[^\s;&|<>()='\"]+", os.fsencode(command))}
    inputs = {}
    for path in sorted(found.files):
        if (path in words or re.fullmatch(_LOCK_FILE, path)) and os.path.isfile(source + b"/" + path):
            with open(source + b"/" + path, "rb") as file:
                inputs[path] = hashlib.file_digest(file, "sha256").hexdigest()
    settings = (sandbox.workdir, sandbox.user, sorted(sandbox.env), found.spec.include)
    return _digest(command, source, settings, inputs)


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


async def _set_up(box: Sandbox, found: Survey, command: str) -> None:
    """Leaves in the sandbox what the command made, and nothing of the project that could go stale."""
    workdir = found.spec.workdir
    if not found.spec.from_host:
        await delivery.run_setup(box, workdir, command)
        return
    with tempfile.TemporaryDirectory(prefix="tmp_", dir=state_folder()) as scratch:
        workspace = await to_thread.run_sync(Workspace.create, Path(scratch, "workspace"), found)
        await workspace.copy_in(box)
    await delivery.run_setup(box, workdir, command)
    await delivery.remove(box, workdir, [*found.files, *found.git_folders])
    in_use = rules.folders_of(await transfer.list_files(box, workdir))
    await delivery.remove(box, workdir, rules.folders_of(found.files) - in_use)


@asynccontextmanager
async def _taking_turns(name: str) -> AsyncIterator[None]:
    """Polls, since a thread that waited for each session of a batch would use up the pool."""
    folder = state_folder() / "setups"
    folder.mkdir(exist_ok=True)
    with (folder / name).open("w") as lock:
        while True:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                await anyio.sleep(0.05)
        yield
