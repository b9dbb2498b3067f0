"""`farhand logs`: prints what a sandbox's services have written."""

from typing import TYPE_CHECKING, Annotated

import typer

from farhand.display import terminal
from farhand.display.live_area import LiveArea
from farhand.sandboxes import existing
from harness.text import clean, harmless

if TYPE_CHECKING:
    from harness import Sandbox

_START_COMMANDS = ("postStart", "postAttach", "start")
_LOG_BYTES = 64 << 10


async def logs(
    service: Annotated[
        str | None, typer.Argument(metavar="SERVICE", help="One of a Compose file's. Default: all.")
    ] = None,
    sandbox: existing.AnyId = None,
) -> None:
    """Print the end of each service's output, and of the start command's.

    By default the sandbox is that of this folder's latest session. One that has stopped is started again,
    and shows only what it has printed since.

    Example:
      farhand logs db
      farhand logs --sandbox $box
    """
    with LiveArea() as live_area:
        async with existing.reach(sandbox, live_area.hooks(ask=False), read_only=True) as box:
            live_area.clear()
            if service:
                status = await existing.service_of(box, service).main.status()
                terminal.stdout.write_bytes(_shown(status.log))
                return
            for name, each in (box.services or {"main": box}).items():
                status = await each.main.status()
                state = "running" if status.exit_code is None else f"exited with {status.exit_code}"
                _section(name, state if status.health == "none" else f"{state}, {status.health}", status.log)
            for process in await box.processes():
                if process.name in _START_COMMANDS:
                    state = "running" if process.exit_code is None else f"exited with {process.exit_code}"
                    text = await _tail(box, process.name, process.stdout_bytes)
                    _section(f"The {process.name} command", state, text)


async def _tail(box: "Sandbox", name: str, size: int) -> str:
    """The end of what a named process had printed when its output had this size."""
    process, chunks = await box.process(name), []
    process.stdout.offset = max(0, size - _LOG_BYTES)
    while process.stdout.offset < size and (chunk := await process.stdout.receive()):
        chunks.append(chunk)
    await process.detach()
    return b"".join(chunks).decode(errors="replace")


def _section(title: str, state: str, text: str) -> None:
    terminal.stdout.print(("bold", title), ("dim", f" ({state})"))
    terminal.stdout.write_bytes(_shown(text))


def _shown(text: str) -> bytes:
    return "".join(f"{line}\n" for line in harmless(clean(text)).splitlines()).encode()
