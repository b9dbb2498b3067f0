"""farhand diff, farhand apply."""

from typing import TYPE_CHECKING, Annotated

import typer

from farhand import terminal
from farhand.arguments import SessionId, find_session
from farhand.display import changes, words
from harness.errors import HarnessError

if TYPE_CHECKING:
    from harness.workspace import Workspace


async def diff(
    session: SessionId = None,
    stat: Annotated[bool, typer.Option("--stat", help="Only the files, and how much each changed.")] = False,
) -> None:
    """Show what a session changed, up to its last checkpoint. Piped, it is a patch for `git apply`.

    Example:
      farhand diff
      farhand diff 3f2a > fix.patch
    """
    workspace = await _workspace(session)
    if stat:
        terminal.stdout.print_lines(changes.diffstat(workspace.diffstat()))
    elif not (patch := workspace.diff()):
        terminal.note("No files changed.")
    elif terminal.stdout.is_terminal:
        terminal.stdout.print_lines(changes.diff(patch))
    else:
        terminal.stdout.write_bytes(patch)


async def apply(
    session: SessionId = None,
    into: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="Another copy of the project. Default: the session's own."),
    ] = None,
) -> None:
    """Merge a session's changes into your folder. On a conflict, nothing is changed.

    Example:
      farhand apply 3f2a
    """
    workspace = await _workspace(session)
    if written := workspace.apply(into=into):
        terminal.stdout.print_lines([f"  {changes.file_name(path)}"] for path in written)
        terminal.stdout.print(
            f"Applied {words.count(len(written), 'file')} to {into or workspace.spec.source}."
        )
    else:
        terminal.stdout.print("There is nothing to apply.")


async def _workspace(prefix: str | None) -> "Workspace":
    from harness import Sessions
    from harness.agent.custody import is_lost, is_stale

    info = await find_session(prefix)
    async with Sessions() as sessions:
        workspace = await sessions.workspace(info.id)
        if workspace is None:
            raise HarnessError(f"Session {info.id} has saved no files.")
        if is_stale(state := await sessions.state(info.id)):
            if info.live:
                remedy = "It is still running; try again when it has finished."
            elif is_lost(state):
                remedy = f"They were lost with a sandbox; `farhand resume {info.id}` has the model redo them."
            else:
                remedy = f"Save them with `farhand resume {info.id}`, then try again."
            terminal.warn(f"This may lack the last changes of session {info.id}. {remedy}")
    return workspace
