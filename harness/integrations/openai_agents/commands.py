"""Commands that outlast a tool call, which the model then polls and writes to by number.

The SDK calls them PTY sessions. One with `tty` has a terminal. Any other has pipes, and takes only Ctrl-C.
"""

import asyncio
import codecs
from contextlib import suppress
from dataclasses import dataclass, field

from agents.sandbox.errors import PtySessionNotFoundError
from agents.sandbox.session import pty_types
from agents.sandbox.session.pty_types import PtyExecUpdate

from harness.errors import UsageError
from harness.sandbox import Process, Sandbox, Terminal
from harness.sandbox.commands import DEFAULT_TIMEOUT, Command, CommandOptions
from sandbox_agent.shared.output import OutputBuffer

_CTRL_C = "\x03"
_FIRST_WAIT_SECONDS = 10.0
_HALF_AN_ANSWER = 512 << 10


@dataclass(slots=True)
class _Running:
    process: Process | Terminal
    decoder: codecs.IncrementalDecoder = field(
        default_factory=lambda: codecs.getincrementaldecoder("utf-8")("replace")
    )


class RunningCommands:
    """The commands of one session that are still running, by the number that the model knows."""

    def __init__(self) -> None:
        self._commands: dict[int, _Running] = {}
        """The one that was used longest ago comes first."""

    async def start(
        self, box: Sandbox, program: Command, user: str | None, timeout: float | None, *, tty: bool
    ) -> int:
        if len(self._commands) >= pty_types.PTY_PROCESSES_MAX:
            spare = min(self._commands, key=lambda number: not self._commands[number].process.done)
            await self._commands.pop(spare).process.aclose()
        options: CommandOptions = {"user": user, "timeout": timeout or DEFAULT_TIMEOUT}
        process: Process | Terminal
        if tty:
            process = await box.terminal(program, **options)
        else:
            options["merge_output"] = True
            process = await box.start(program, **options)
        number = pty_types.allocate_pty_process_id(set(self._commands))
        self._commands[number] = _Running(process)
        return number

    async def answer(
        self, number: int, keys: str, seconds: float | None, tokens: int | None
    ) -> PtyExecUpdate:
        command = self._use(number)
        wait = pty_types.resolve_pty_write_yield_time_ms(
            yield_time_ms=int(1000 * (seconds or 0)), input_empty=not keys
        )
        if isinstance(command.process, Terminal):
            await command.process.write(keys)
        elif _CTRL_C in keys:
            command.process.cancel()
        elif keys:
            # The SDK knows this error by its words, and tells the model to ask for a terminal.
            raise RuntimeError("stdin is not available for this process")
        return await self.collect(number, wait / 1000, tokens)

    async def collect(self, number: int, seconds: float | None, tokens: int | None) -> PtyExecUpdate:
        """What the command prints until it ends, or until the time has passed."""
        command = self._use(number)
        wait = pty_types.clamp_pty_yield_time_ms(
            int(1000 * (_FIRST_WAIT_SECONDS if seconds is None else seconds))
        )
        output = OutputBuffer(_HALF_AN_ANSWER, _HALF_AN_ANSWER)
        exit_code, note = None, ""
        missed_before = _missed(command.process)
        with suppress(TimeoutError):
            async with asyncio.timeout(wait / 1000):
                exit_code, note = await _drain(command.process, output)
        if exit_code is not None:
            self._commands.pop(number, None)
            await command.process.aclose()
        left_out = output.dropped + _missed(command.process) - missed_before
        gap = f"\n[{left_out:,} bytes left out]\n".encode() if left_out else b""
        text = command.decoder.decode(output.head + gap + output.tail, final=exit_code is not None)
        text, original_tokens = pty_types.truncate_text_by_tokens(text + note, tokens)
        return PtyExecUpdate(number if exit_code is None else None, text.encode(), exit_code, original_tokens)

    async def end_all(self) -> None:
        commands, self._commands = self._commands, {}
        await asyncio.gather(*(command.process.aclose() for command in commands.values()))

    def _use(self, number: int) -> _Running:
        if number not in self._commands:
            raise PtySessionNotFoundError(session_id=number)
        self._commands[number] = self._commands.pop(number)
        return self._commands[number]


def _missed(process: Process | Terminal) -> int:
    """How many bytes the sandbox has dropped since nobody came for them."""
    return process.stdout.dropped if isinstance(process, Terminal) else 0


async def _drain(process: Process | Terminal, output: OutputBuffer) -> tuple[int, str]:
    """The exit code, and what the model must be told besides the output."""
    try:
        while chunk := await process.stdout.receive():
            output.append(chunk)
        done = await process.wait()
    except UsageError as error:
        return 126, str(error)
    if done.spawn_errno is not None:
        return done.exit_code, f"{done.spawn_error}\n"
    return done.exit_code, "\n[Timed out, and was killed.]" if done.timed_out else ""
