"""Joins the user's terminal to one in a sandbox. Only here do a sandbox's escape sequences get through."""

import asyncio
import os
import signal
import termios
import tty
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Unpack

from farhand.display import terminal
from harness.concurrency import in_daemon_thread
from harness.errors import HarnessError
from harness.sandbox import Completed, Sandbox, Terminal
from harness.sandbox.commands import Command, CommandOptions
from sandbox_agent.shared.resources import MAX_INPUT_BYTES, MAX_TERMINAL_SIDE
from sandbox_agent.shared.tasks import race

_SIMPLER_TERMS = ("dumb", "linux", "screen", "screen-256color", "vt100", "vt220", "xterm")
"""Every terminfo database has these. Any other terminal is called xterm-256color, which it can emulate."""
_RESET_MODES = (
    b"\x1b[?1047l\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1006l\x1b[?2004l\x1b[?1l\x1b>\x1b[?25h\x1b[m\r\n"
)
"""Undoes a full-screen program: its screen, mouse, bracketed paste, keypad, hidden cursor and colours."""


async def interact(box: Sandbox, command: Command | None, **options: Unpack[CommandOptions]) -> Completed:
    """Run a program on a terminal in the sandbox, or with None a shell, until it ends."""
    options["env"] = {**_terminal_variables(), **(options.get("env") or {})}
    async with box.terminal(command, size=_size(), **options) as remote:
        has_tidied_up = False
        try:
            with _raw_mode():
                await race(_show(remote), _type(remote), _follow_size(remote))
            done = await remote.wait()
            has_tidied_up = done.exit_code < 128 and not done.timed_out
            return done
        finally:
            if not has_tidied_up and terminal.stdout.can_redraw:
                with suppress(OSError):
                    terminal.stdout.write_bytes(_RESET_MODES)


def _terminal_variables() -> dict[str, str]:
    names = ("TERM", "COLORTERM") if os.environ.get("TERM") in _SIMPLER_TERMS else ("COLORTERM",)
    return {name: os.environ[name] for name in names if name in os.environ}


def _size() -> tuple[int, int]:
    columns, rows = os.get_terminal_size(0)
    return min(columns or 80, MAX_TERMINAL_SIDE), min(rows or 24, MAX_TERMINAL_SIDE)


@contextmanager
def _raw_mode() -> Iterator[None]:
    """Pass every key on, Ctrl-C and Ctrl-Z too. What was typed ahead is kept."""
    loop, before = asyncio.get_running_loop(), termios.tcgetattr(0)
    make_raw = partial(tty.setraw, 0, termios.TCSANOW)
    try:
        make_raw()
        loop.add_signal_handler(signal.SIGCONT, make_raw)  # The user's shell resets a stopped job's modes.
        terminal.stderr.is_raw = terminal.stderr.is_terminal
        yield
    finally:
        terminal.stderr.is_raw = False
        loop.remove_signal_handler(signal.SIGCONT)
        with suppress(termios.error):  # The terminal may be what went away.
            termios.tcsetattr(0, termios.TCSANOW, before)


async def _show(remote: Terminal) -> None:
    # On a thread, so that a terminal that is slow to draw does not hold up the keys.
    async for chunk in remote.stdout:
        await in_daemon_thread(partial(terminal.stdout.write_bytes, chunk))


async def _type(remote: Terminal) -> None:
    while keys := await terminal.read_stdin(MAX_INPUT_BYTES):
        await remote.write(keys)
    raise HarnessError("The terminal was closed.")


async def _follow_size(remote: Terminal) -> None:
    loop, changed = asyncio.get_running_loop(), asyncio.Event()
    loop.add_signal_handler(signal.SIGWINCH, changed.set)
    try:
        while True:
            if (size := _size()) != remote.size:
                await remote.resize(*size)
            await changed.wait()
            changed.clear()
    finally:
        loop.remove_signal_handler(signal.SIGWINCH)
