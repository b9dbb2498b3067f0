"""`farhand exec`: runs one command in a sandbox."""

import os
import sys
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, Annotated

import typer

from farhand import status
from farhand.display import terminal
from farhand.display.live_area import LiveArea
from farhand.options.base import Seconds, option
from farhand.options.groups import WorkspaceOptions
from farhand.sandboxes import tickets

if TYPE_CHECKING:
    from harness import Completed

_PER_COMMAND = {"workdir", "user", "env", "timeout"}


class ExecOptions(WorkspaceOptions):
    """A sandbox's options, and the command's time limit."""

    timeout: Seconds | None = option("TIME", "Kill the command after this long, and exit with 124.")


async def execute(
    options: ExecOptions,
    command: Annotated[list[str], typer.Argument(metavar="COMMAND...", help="A program and its arguments.")],
    sandbox: tickets.SandboxId = None,
) -> int:
    """Run one command in a new sandbox, or in one that is up.

    Its output is streamed, and piped stdin is passed on. The exit status is the command's own, or 125 if
    Farhand failed. Nothing is copied in unless you ask.

    Example:
      farhand exec -- python3 --version
      farhand exec --image my-project:dev --workspace . -- sh -c 'make && make test'
    """
    from farhand.sandboxes.create import open_sandbox
    from farhand.sandboxes.stdio import pipe
    from harness.sandbox.refusals import is_tight

    async with AsyncExitStack() as stack:
        live_area = stack.enter_context(LiveArea())
        opening = open_sandbox(options, sandbox, live_area.hooks(), per_command=_PER_COMMAND)
        box = await stack.enter_async_context(opening)
        live_area.clear()
        with_stdin = sys.stdin is not None and not sys.stdin.isatty()
        async with box.start(
            command,
            open_stdin=with_stdin,
            timeout=options.timeout,
            cwd=options.workdir,
            user=options.user,
            env=options.variables(),
        ) as process:
            return _explain(await pipe(process, with_stdin=with_stdin, explain_refusals=is_tight(box.spec)))


def _explain(done: "Completed") -> int:
    if done.spawn_errno is not None:
        hint = " For a script, use: sh -c 'SCRIPT'" if " " in done.spawn_path else ""
        terminal.error(f"Could not start {done.spawn_path}: {os.strerror(done.spawn_errno)}.{hint}")
    if done.out_of_memory:
        terminal.warn("The sandbox's memory limit killed a process. Raise it with --memory.")
    if done.out_of_processes:
        terminal.warn("The sandbox reached its limit on processes.")
    if done.timed_out:
        terminal.error("The command timed out.")
        return status.TIMED_OUT
    return done.exit_code
