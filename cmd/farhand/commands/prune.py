"""`farhand sandbox prune`: removes stopped sandboxes and outdated builds."""

from typing import Annotated

import typer

from farhand.display import terminal
from farhand.options.groups import EngineOptions
from farhand.options.settings import with_settings
from harness import Sessions, images
from harness.sandbox import list_sandboxes, saved_tickets
from harness.sandbox.engines.docker.engine import find_docker
from harness.sandbox.ticket import Ticket


async def prune(
    options: EngineOptions,
    force: Annotated[bool, typer.Option("--force", help="Also those that hold work.")] = False,
) -> None:
    """Remove stopped sandboxes, unused --setup images, and the builds of other versions of Farhand.

    It spares what is running, a server's paused sandboxes, and one that holds the only copy of a file. For
    seven days it also spares that of a session with unapplied changes or commits.

    Example:
      farhand sandbox prune
    """
    options = with_settings(options)
    async with Sessions() as sessions:
        removed = await sessions.prune(options.engine, force=force, engine_options=options.for_engine())
    await _forget_ended(options)
    docker = find_docker(options.engine, options.for_engine())
    builds = await docker.daemon.call_without_timeout(images.prune) if docker else []
    terminal.stdout.print_lines([f"Removed sandbox {info.id}."] for info in removed)
    terminal.stdout.print_lines([f"Removed {each.kind} {each.name}."] for each in builds)
    if not (removed or builds):
        terminal.stdout.print("There is nothing to remove.")


async def _forget_ended(options: EngineOptions) -> None:
    specs = {each: Ticket.decode(saved_tickets.read(each)).spec for each in saved_tickets.ids()}
    present = {info.id for info in await list_sandboxes(options.engine, engine_options=options.for_engine())}
    for sandbox_id in specs.keys() - present:
        spec = specs[sandbox_id]
        if (spec.engine, spec.engine_options) == (options.engine, options.for_engine()):
            saved_tickets.forget(sandbox_id)
