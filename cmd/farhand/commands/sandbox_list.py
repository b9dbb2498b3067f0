"""`farhand sandbox list` and `farhand sandbox rm`."""

import time
from typing import Annotated

import typer

from farhand.display import terminal, words
from farhand.options.arguments import JsonLines
from farhand.options.groups import EngineOptions
from farhand.options.ids import by_prefix
from farhand.options.settings import with_settings
from farhand.sandboxes import existing
from harness.agent.names import SESSION_LABEL
from harness.errors import HarnessError
from harness.sandbox import SandboxInfo, list_sandboxes, remove_sandbox, saved_tickets
from harness.sandbox.ticket import Ticket
from harness.text import one_line


async def list_all(options: EngineOptions, as_json: JsonLines = False) -> None:
    """List the sandboxes on an engine, whoever started them, the oldest first.

    Example:
      farhand sandbox list --engine kubernetes --engine-option namespace=agents
    """
    found = await _on_engine(with_settings(options))
    if as_json:
        for info in found:
            plain = {name: getattr(info, name) for name in ("id", "engine", "image", "state")}
            created, labels = info.created.timestamp(), dict(info.labels)
            terminal.stdout.print_json({"version": 1, **plain, "created": created, "labels": labels})
    else:
        terminal.stdout.print_table(("ID", "STATE", "STARTED", "SESSION", "IMAGE"), map(_row, found))


def _row(info: SandboxInfo) -> tuple[str, ...]:
    started = words.age(time.time() - info.created.timestamp())
    return (info.id, info.state, started, one_line(info.labels.get(SESSION_LABEL, "")), one_line(info.image))


async def _on_engine(options: EngineOptions) -> list[SandboxInfo]:
    return await list_sandboxes(options.engine, engine_options=options.for_engine())


async def remove(
    options: EngineOptions,
    prefixes: Annotated[
        list[str],
        typer.Argument(
            metavar="ID...", help="Ids, or their starts.", autocompletion=existing.complete_sandbox
        ),
    ],
    force: Annotated[bool, typer.Option("--force", help="Also if a session owns them.")] = False,
) -> None:
    """Remove sandboxes, running or not, with all their files.

    Example:
      farhand sandbox rm 9c1e
    """
    options = with_settings(options)
    chosen = {}
    for prefix in prefixes:
        if sandbox_id := by_prefix(prefix, saved_tickets.ids(), "sandbox"):
            spec = Ticket.decode(saved_tickets.read(sandbox_id)).spec
            chosen[sandbox_id] = (spec.engine, spec.engine_options)
        else:
            chosen[await _find_on_engine(prefix, options, force)] = (options.engine, options.for_engine())
    for sandbox_id, (engine, engine_options) in chosen.items():
        removed = await remove_sandbox(sandbox_id, engine, engine_options=engine_options)
        saved_tickets.forget(sandbox_id)
        terminal.stdout.print(f"Removed {sandbox_id}." if removed else f"{sandbox_id} had already ended.")


async def _find_on_engine(prefix: str, options: EngineOptions, force: bool) -> str:
    found = {info.id: info for info in await _on_engine(options)}
    if not (sandbox_id := by_prefix(prefix, found, "sandbox")):
        raise HarnessError(f"There is no sandbox {prefix!r} on {options.engine}. See `farhand sandbox list`.")
    if not force and (session := found[sandbox_id].labels.get(SESSION_LABEL)):
        raise HarnessError(
            f"Sandbox {sandbox_id} belongs to session {session}, and may hold its work. "
            f"Remove both with `farhand rm {session}`, or the sandbox alone with --force."
        )
    return sandbox_id
