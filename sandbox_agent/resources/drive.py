"""The DriveTerminal operation: opens a terminal or types into it, and waits for its screen to settle.

A pause in the output is not enough to go by, since a program echoes a line at once and answers it later. So
in each pause the terminal's foreground processes are looked at, to tell those that work from those that wait.
"""

import asyncio
import math
import re
from collections.abc import Sequence

from sandbox_agent.jobs.job import LocalJob
from sandbox_agent.process.pseudo_terminal import Activity
from sandbox_agent.resources.operations import require, require_small_input, start_process
from sandbox_agent.resources.registry import ResourceRegistry
from sandbox_agent.resources.terminal import TerminalResource
from sandbox_agent.shared.resources import MAX_PAUSES
from sandbox_agent.wire import sandbox_pb2 as wire

PAUSE_SECONDS = 0.15
"""How long the output of a program that reads the terminal must pause."""
DOUBTFUL_PAUSE_SECONDS = 1.1
"""The same for one that has printed no new text, or whose unfinished line only looks like a prompt."""
_ESCAPE = re.compile(rb"\x1b(?:\[[0-?]*+[ -/]*+[@-~]|[ -/]*+[0-~])")
_LOOKED_AT_BYTES = 4096
_LAST_DRAWING_SECONDS = 5


async def drive_terminal(job: LocalJob, registry: ResourceRegistry) -> wire.Result:
    """Run a DriveTerminal operation."""
    operation, asked = job.operation, job.operation.drive_terminal
    require_small_input(operation)
    require(asked.wait_seconds >= 0, f"A wait cannot be {asked.wait_seconds} seconds.")
    require(len(asked.pauses) <= MAX_PAUSES, f"Typing pauses at most {MAX_PAUSES} times.")
    if opens := asked.open.HasField("command"):
        require(asked.open.HasField("terminal"), "A terminal needs a size.")
        await start_process(operation, asked.open, registry)
    terminal = registry.find(asked.open.ref, TerminalResource)
    display = terminal.display()
    clock = asyncio.get_running_loop().time
    deadline = clock() + asked.wait_seconds
    since = display.shown
    if operation.input:
        if opens:  # A password prompt discards what was typed before it.
            await _settle(terminal, since, asked.wait_seconds / 2, keys=b"")
        require(
            not terminal.stdin.is_blocked, "Nothing was typed: the program has not read the earlier keys."
        )
        since = await _type(terminal, operation.input, asked.pauses)

    result = wire.Result()
    resource = result.resource
    keys = operation.input if opens or operation.input else None
    resource.settled = await _settle(terminal, since, deadline - clock(), keys=keys)
    terminal.report(resource)
    if terminal.ended:
        await display.catch_up(max(deadline - clock(), _LAST_DRAWING_SECONDS))
    await display.show(resource.screen)
    return result


async def _type(terminal: TerminalResource, keys: bytes, pauses: Sequence[int]) -> int:
    """Type keys, stopping for a moment at each pause. Returns the output's offset before the last of them."""
    typed = 0
    for pause in pauses:
        if terminal.stdin.is_blocked:
            break
        terminal.stdin.put(keys[typed:pause])
        typed = pause
        await _settle(terminal, 0, DOUBTFUL_PAUSE_SECONDS, keys=b"")
    terminal.stdin.put(keys[typed:])
    return terminal.output.size


async def _settle(terminal: TerminalResource, since: int, seconds: float, *, keys: bytes | None) -> bool:
    """Wait at most this long for a terminal to settle. False if it has not.

    Args:
        terminal: The terminal.
        since: The offset after which output is news.
        seconds: The longest wait.
        keys: What was just typed: nothing if it was just opened, and None if neither happened.
    """
    clock = asyncio.get_running_loop().time
    began = idle_since = clock()
    size = terminal.output.size
    while True:
        waited = clock() - began
        # Each look reads all of /proc, so they grow rarer in a long wait.
        interval = min(max(PAUSE_SECONDS / 3, waited / 20), DOUBTFUL_PAUSE_SECONDS / 2)
        if await terminal.wait_until(lambda: False, min(interval, seconds - waited)):
            return True
        if clock() - began >= seconds:
            return False
        is_printing = terminal.output.size > size or terminal.display().is_behind
        if is_printing or (activity := terminal.activity()) is Activity.COMPUTING:
            size, idle_since = terminal.output.size, clock()
        elif clock() - idle_since >= _pause_needed(terminal, since, activity, keys):
            return True


def _pause_needed(terminal: TerminalResource, since: int, activity: Activity, keys: bytes | None) -> float:
    """For how long a terminal must stay as it is to have settled."""
    _, news = terminal.output.read(max(since, terminal.output.size - _LOOKED_AT_BYTES))
    text = _ESCAPE.sub(b"", news)
    if activity is not Activity.READING:
        return DOUBTFUL_PAUSE_SECONDS if text and not text.endswith((b"\r", b"\n")) else math.inf
    if keys is None and not news:
        return math.inf
    # After Escape, a program waits a while to see whether that began a longer key.
    return PAUSE_SECONDS if text.strip() and not (keys or b"").endswith(b"\x1b") else DOUBTFUL_PAUSE_SECONDS
