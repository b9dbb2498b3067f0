"""Finds and opens the sandbox that an id means: a session's, or one from `farhand sandbox up`."""

from __future__ import annotations

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Annotated

import typer

from farhand.options.ids import by_prefix
from harness.errors import HarnessError, UsageError
from harness.sandbox import saved_tickets

if TYPE_CHECKING:
    from harness import Hooks, Sandbox


def complete_sandbox(incomplete: str) -> list[str]:
    """The ids from `farhand sandbox up` that begin with `incomplete`, for the shell's completion."""
    with suppress(OSError):
        return [each for each in saved_tickets.ids() if each.startswith(incomplete)]
    return []


def complete(incomplete: str) -> list[str]:
    """As `complete_sandbox`, with the ids of sessions too."""
    from farhand.options.arguments import complete_session

    return [*complete_sandbox(incomplete), *complete_session(incomplete)]


AnyId = Annotated[
    str | None,
    typer.Option(metavar="ID", help="A session, or one from `farhand sandbox up`.", autocompletion=complete),
]

ServiceName = Annotated[
    str | None, typer.Option(metavar="NAME", help="A service of its Compose file. Default: the main one.")
]


def service_of(box: Sandbox, name: str | None) -> Sandbox:
    """One service of a group, or with no name the sandbox itself. Raises UsageError if there is none."""
    if name is None:
        return box
    if name not in box.services:
        choice = f"Choose from: {', '.join(box.services)}." if box.services else "It has no Compose file."
        raise UsageError(f"The sandbox has no service {name!r}. {choice}")
    return box.services[name]


async def known_ids(prefixes: Sequence[str]) -> list[str]:
    """The ids that the prefixes may mean. A sandbox's whole id needs no look at the sessions."""
    sandboxes = saved_tickets.ids()
    if set(prefixes) <= set(sandboxes):
        return sandboxes

    from farhand.options.arguments import stored_sessions

    return [*sandboxes, *(info.id for info in await stored_sessions())]


@asynccontextmanager
async def reach(prefix: str | None, hooks: Hooks, *, read_only: bool = False) -> AsyncIterator[Sandbox]:
    """Use a sandbox for the length of a block. With no id, that of this folder's latest session."""
    from harness import Sandbox

    if (chosen := await find_id(prefix)) in saved_tickets.ids():
        async with Sandbox.attach(saved_tickets.read(chosen), hooks=hooks) as box:
            yield box
    else:
        from harness import Sessions

        async with Sessions() as sessions, sessions.sandbox(chosen, read_only=read_only, hooks=hooks) as box:
            yield box


async def find_id(prefix: str | None) -> str:
    """The whole id that a prefix means. With none, that of this folder's latest session."""
    if prefix is None:
        from farhand.options.arguments import find_session

        return (await find_session(None)).id
    if chosen := by_prefix(prefix, await known_ids([prefix]), "session or sandbox"):
        return chosen
    raise HarnessError(
        f"There is no session {prefix!r}, and no sandbox {prefix!r} from `farhand sandbox up`. "
        "`farhand sandbox list` shows each sandbox with its session."
    )
