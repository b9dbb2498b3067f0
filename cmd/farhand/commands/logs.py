"""`farhand logs`: prints what a sandbox's services have written."""

from typing import Annotated

import typer

from farhand.display import terminal
from farhand.display.live_area import LiveArea
from farhand.sandboxes import existing
from harness.errors import UsageError
from harness.sandbox import saved_tickets
from harness.sandbox.logs import ServiceLog, read_logs
from harness.text import clean, harmless


async def logs(
    service: Annotated[
        str | None, typer.Argument(metavar="SERVICE", help="One of a Compose file's, or start. Default: all.")
    ] = None,
    sandbox: existing.AnyId = None,
) -> None:
    """Print the end of each service's output, and of the start command's.

    By default the sandbox is that of this folder's latest session. If it has stopped, the output is as it
    was then.

    Example:
      farhand logs db
      farhand logs --sandbox $box
    """
    found = await _read(await existing.find_id(sandbox))
    if not (chosen := [log for log in found if service in (None, log.name)]):
        names = ", ".join(log.name for log in found)
        raise UsageError(f"The sandbox has no service {service!r}. Choose from: {names}.")
    for log in chosen:
        if service is None:
            terminal.stdout.print(("bold", log.name), ("dim", f" ({log.state})"))
        lines = harmless(clean(log.text)).splitlines()
        terminal.stdout.write_bytes("".join(f"{line}\n" for line in lines).encode())


async def _read(chosen: str) -> list[ServiceLog]:
    with LiveArea() as live_area:
        hooks = live_area.hooks(ask=False)
        if chosen in saved_tickets.ids():
            async with existing.reach(chosen, hooks) as box:
                return await read_logs(box)
        from harness import Sessions

        async with Sessions() as sessions:
            return await sessions.logs(chosen, hooks=hooks)
