"""Begins a session: its first settings, and its place in the store."""

import os
import time
from pathlib import Path
from typing import Literal

from harness.agent.broadcast import Broadcast
from harness.agent.names import new_folder_name, placed
from harness.agent.retention import HOME_LABEL, home_label
from harness.agent.settings import Settings
from harness.home import session_folder
from harness.sandbox import Sandbox, SandboxSpec
from harness.sandbox.spec import DEFAULT_WORKDIR
from harness.session.items import Configured
from harness.session.store import SessionStore
from harness.session.summary import Summary
from harness.skills import Instructions, find_skills, read_instructions
from harness.text import valid_unicode
from harness.workspace import WorkspaceSpec

WorkspaceChoice = WorkspaceSpec | str | os.PathLike[str] | Literal[False] | None


def found(
    session_id: str, sandbox: Sandbox | SandboxSpec | str | None, choice: WorkspaceChoice, events: Broadcast
) -> Settings:
    """Reads the project's skills and instructions, so it blocks."""
    folder_name = new_folder_name(session_id)
    if isinstance(sandbox, Sandbox):
        spec, workdir = sandbox.spec, sandbox.environment.workdir
    else:
        spec = SandboxSpec.of(sandbox)
        workdir = spec.workdir or DEFAULT_WORKDIR
    spec = SandboxSpec.of(spec, labels={**spec.labels, HOME_LABEL: home_label()})
    if choice is False:
        return Settings(sandbox=spec, folder_name=folder_name)
    workspace = _workspace(choice, workdir)
    if workspace is not None and not isinstance(sandbox, Sandbox):
        workspace = placed(workspace, spec.engine, folder_name)

    project = Path(workspace.source) if workspace and workspace.source else None
    private = str(session_folder(folder_name) / "skills") if spec.engine == "host" else None
    skills = find_skills(project, into=private)
    instructions = read_instructions(project) if project else Instructions("", ())
    for warning in (*skills.warnings, *instructions.warnings):
        events.notice(warning, "warning")
    return Settings(
        sandbox=spec,
        workspace=workspace,
        folder_name=folder_name,
        skills=tuple(skills.skills),
        instructions=instructions.text,
    )


async def store_new(store: SessionStore, session_id: str, settings: Settings) -> None:
    first = Configured(at=time.time(), settings=settings.stored())
    folder = valid_unicode(settings.workspace.source or "") if settings.workspace else ""
    summary = Summary(model=settings.model, updated=first.at)
    await store.create(session_id, folder=folder, items=[first], summary=summary)


def _workspace(choice: WorkspaceSpec | str | os.PathLike[str] | None, workdir: str) -> WorkspaceSpec | None:
    if isinstance(choice, WorkspaceSpec):
        return choice
    if choice is None and workdir == "/":
        return None
    return WorkspaceSpec(None if choice is None else os.fspath(choice), workdir)
