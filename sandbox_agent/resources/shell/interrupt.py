"""Ends one script of a lasting shell, and spares the shell and the background jobs of earlier scripts."""

import asyncio
import os
import re
import signal
from collections.abc import Callable
from contextlib import suppress

from sandbox_agent.process.child import ChildProcess
from sandbox_agent.process.memory import read_kernel_file
from sandbox_agent.process.tags import ProcessTags

_PATIENCE_SECONDS = 3.0
_STEP_SECONDS = 0.002
_LONGEST_STEP_SECONDS = 0.1


async def interrupt(run: ChildProcess, tags: ProcessTags, number: int, send: Callable[[], None]) -> bool:
    """Make a shell abandon its script, and kill all that the script has started.

    Args:
        run: Has the shell's pid and the script's tag. It ends when the shell reports a status, or exits.
        tags: Finds the script's processes.
        number: The signal at which the shell abandons its script.
        send: Sends that signal.

    Returns:
        False if the shell does not obey, and so must be killed.
    """
    loop = asyncio.get_running_loop()
    deadline, step = loop.time() + _PATIENCE_SECONDS, _STEP_SECONDS
    while loop.time() < deadline:
        found = [each.pid for each in tags.find(range(run.tag, run.tag + 1)) if each.pid != run.pid]
        if run.status is None:
            if _is_in_mask(run.pid, b"SigCgt", number) is False:
                return False
            # The shell must know before a child dies, or it would go on to the script's next command.
            send()
            await run.ends_within(step)
            while _is_in_mask(run.pid, b"ShdPnd", number) and run.status is None:
                if loop.time() >= deadline:
                    return False
                await run.ends_within(step)
        elif not found:
            return True
        # For the same reason, every subshell is stopped before any of its children dies.
        for each in (signal.SIGSTOP, signal.SIGKILL):
            for pid in found:
                with suppress(OSError):
                    os.kill(pid, each)
        await asyncio.sleep(step)
        step = min(2 * step, _LONGEST_STEP_SECONDS)
    return False


def _is_in_mask(pid: int, field: bytes, number: int) -> bool | None:
    """Whether a signal is in one of a process's signal masks. None where /proc does not show that mask."""
    match = re.search(rb"^%b:\s*(\w+)" % field, read_kernel_file(f"/proc/{pid}/status"), re.MULTILINE)
    return bool(int(match[1], 16) >> (number - 1) & 1) if match else None
