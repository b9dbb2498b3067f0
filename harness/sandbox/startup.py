"""Runs the commands that start services in a sandbox, and words the failure of those and of setup steps."""

from __future__ import annotations

import asyncio
import logging
from typing import TYPE_CHECKING

from harness.errors import advice
from harness.images.progress import OnProgress, Progress
from harness.sandbox.commands import Completed
from harness.sandbox.engine import capabilities_of
from harness.sandbox.errors import StartCommandError
from harness.sandbox.spec import SandboxSpec
from harness.text import clean, harmless
from sandbox_agent.shared.tasks import stop

if TYPE_CHECKING:
    from harness.sandbox.sandbox import Sandbox

logger = logging.getLogger(__name__)

SETUP_TIMEOUT = 3600
_SHOWN_OUTPUT_BYTES = 8000

_POLL_SECONDS = 1.0
_IDLE_CPU = 0.1
"""The part of one processor below which a sandbox counts as idle."""
_IDLE_POLLS_WHILE_LISTENING = 3
_IDLE_POLLS = 15
_MOST_POLLS = 120


async def run_start_command(
    box: Sandbox, command: str, *, name: str = "start", progress: OnProgress | None = None
) -> None:
    """Run a command that starts a service, once in each boot of a sandbox. What it starts stays up.

    It returns when the command ends. One that stays in the foreground is left running, once the sandbox has
    been idle for 3 seconds with a new port listening, or for 15 with none, and after two minutes at most.

    Args:
        box: The sandbox.
        command: A script for its shell.
        name: What `Sandbox.process` finds the command and its output by.
        progress: Told that the command runs.

    Raises:
        StartCommandError: It failed while it was awaited. The message has the end of its output.
    """
    if any((p.name, p.command) == (name, command) and not p.exit_code for p in await box.processes()):
        return
    if progress:
        progress(Progress(f"Running the {name} command"))
    ports = await box.ports()
    process = await box.start(command, name=name, merge_output=True)
    ending, settling = asyncio.create_task(process.wait()), asyncio.create_task(_settle(box, ports))
    try:
        await asyncio.wait([ending, settling], return_when=asyncio.FIRST_COMPLETED)
    finally:
        await stop([ending, settling])
    if ending.cancelled():
        settling.result()
        logger.warning("The %s command has not ended, and is left running as a service.", name)
    elif (done := ending.result()).exit_code:
        raise StartCommandError(f"The {name} command {how_it_failed(done, box.spec)}")


def how_it_failed(done: Completed, spec: SandboxSpec) -> str:
    """The rest of a sentence about a command that failed, followed by the end of its merged output."""
    ending = "timed out" if done.timed_out else f"failed with exit code {done.exit_code}"
    output = done.stdout[-_SHOWN_OUTPUT_BYTES:].decode(errors="replace") + done.spawn_error
    closed = spec.network == "none" and not spec.allow_hosts and capabilities_of(spec.engine).isolates
    option = advice("allow-host", "allow_hosts", host="HOST")
    hint = f"\nThe sandbox has no network. If the command needs one, use {option}." if closed else ""
    return f"{ending}:\n{harmless(clean(output)).strip()}{hint}"


async def _settle(box: Sandbox, earlier_ports: list[int]) -> None:
    """Wait until the sandbox looks as it does when a server has finished starting."""
    idle_polls, used = 0, (await box.usage()).cpu_seconds
    for _ in range(_MOST_POLLS):
        await asyncio.sleep(_POLL_SECONDS)
        before, used = used, (await box.usage()).cpu_seconds
        idle_polls = idle_polls + 1 if used - before < _IDLE_CPU * _POLL_SECONDS else 0
        is_listening = not set(earlier_ports).issuperset(await box.ports())
        if idle_polls >= (_IDLE_POLLS_WHILE_LISTENING if is_listening else _IDLE_POLLS):
            return
