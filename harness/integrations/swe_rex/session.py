"""`TerminalSession`: a SWE-ReX session, which is an interactive bash on a terminal.

It is not a lasting shell, because tasks rely on what a terminal does: programs may prompt, and a command
runs on after its timeout, until it is interrupted.
"""

import asyncio
import re
import shlex
import signal
from collections.abc import Sequence
from contextlib import suppress

from swerex.exceptions import (
    BashIncorrectSyntaxError,
    CommandTimeoutError,
    NoExitCodeError,
    NonZeroExitCodeError,
    SessionNotInitializedError,
)
from swerex.runtime import abstract as rex

from harness.concurrency import to_completion
from harness.integrations.swe_rex.output import SessionOutput, SessionReply
from harness.sandbox import Sandbox, Terminal

_PROMPT_SECONDS = 10.0
"""For a prompt that nothing should delay."""
_EXIT_CODE_SECONDS = 1.0
_NOT_PLAIN = re.compile(rb"[^ -&(-\[\]-~]")


def failure_message(action: rex.Command | rex.BashAction, exit_code: int, output: str) -> str:
    """The message of the error for a command that failed its check."""
    message = f"Command {action.command!r} failed with exit code {exit_code}. It printed:\n{output}"
    return f"{action.error_msg}: {message}" if action.error_msg else message


class TerminalSession:
    """Types commands to one bash, and reads its output up to the prompt. Call `start` first."""

    def __init__(self) -> None:
        self._terminal: Terminal | None = None
        self._output = SessionOutput()
        self._number = 0
        self._turn = asyncio.Lock()
        self._notice = ""
        """What bash said of a job that had to be killed. As in SWE-ReX, the next command shows it."""

    async def start(
        self, box: Sandbox, request: rex.CreateBashSessionRequest
    ) -> rex.CreateBashSessionResponse:
        """Start bash, and have it read the request's files."""
        prompts = f"PS1={shlex.quote(self._output.prompt)} PS2= PS0="
        # The second keeps the prompt from what `activate` scripts do to it.
        set_up = f"stty -echo; set +H +o history; export {prompts} PROMPT_COMMAND={shlex.quote(prompts)}"
        sourced = "".join(f"source {path}\n" for path in request.startup_source)
        try:
            async with self._turn:
                self._terminal = await box.terminal(["bash"], env={"TERM": "dumb"})
                await self._command(set_up, (), _PROMPT_SECONDS + request.startup_timeout)
                reply = await self._command(sourced + set_up, (), _PROMPT_SECONDS + request.startup_timeout)
        except BaseException:
            await to_completion(self.close())
            raise
        return rex.CreateBashSessionResponse(output=reply.text)

    async def run(self, box: Sandbox, action: rex.Action) -> rex.BashObservation:
        """Carry out an action, after any that is under way. An interrupt does not wait to press Ctrl-C."""
        if isinstance(action, rex.BashInterruptAction):
            if self._turn.locked():
                await self._open().write("\x03")
            async with self._turn:
                return await self._interrupt(box, action)
        async with self._turn:
            try:
                if action.is_interactive_command or action.is_interactive_quit:
                    return await self._interact(action)
                await _check_syntax(box, action.command)
                return await self._run(action)
            except CommandTimeoutError:
                problem = f"The command {action.command!r} timed out after {action.timeout} s."
                raise CommandTimeoutError(problem) from None

    async def close(self) -> None:
        """Kill bash and all that it started."""
        if self._terminal:
            await self._terminal.aclose()

    async def _run(self, action: rex.BashAction) -> rex.BashObservation:
        text, matched, exit_code = await self._command(action.command, action.expect, action.timeout)
        text, self._notice = self._notice + text, ""
        if exit_code is None and action.check != "ignore":
            with suppress(CommandTimeoutError):
                rest, _, exit_code = await self._read((), self._number, _EXIT_CODE_SECONDS)
                text += rest
        if action.check == "raise" and exit_code is None:
            raise NoExitCodeError(
                f"The command {action.command!r} printed {matched!r}, and is still running."
            )
        if action.check == "raise" and exit_code:
            raise NonZeroExitCodeError(failure_message(action, exit_code, text))
        exit_code = None if action.check == "ignore" else exit_code
        return rex.BashObservation(output=text, exit_code=exit_code, expect_string=matched)

    async def _interact(self, action: rex.BashAction) -> rex.BashObservation:
        await self._open().write(f"{action.command}\n")
        text, matched, exit_code = await self._read(action.expect, None, action.timeout)
        if exit_code is not None:
            await self._settle()
        if not action.is_interactive_quit:  # Some programs echo what they are sent.
            text = text.lstrip().removeprefix(action.command).strip()
        return rex.BashObservation(output=text, exit_code=0, expect_string=matched)

    async def _interrupt(self, box: Sandbox, action: rex.BashInterruptAction) -> rex.BashObservation:
        for _ in range(action.n_retry):
            await self._open().write("\x03")
            with suppress(CommandTimeoutError):
                text, matched, exit_code = await self._read(action.expect, None, action.timeout + 0.2)
                break
        else:
            await self._kill_foreground_job(box)
            text, matched, exit_code = await self._read(action.expect, None, _PROMPT_SECONDS)
            if text.endswith("Killed\n"):
                text, self._notice = text.removesuffix("Killed\n"), "Killed\n"
        if exit_code is not None:
            text += await self._settle()
        return rex.BashObservation(output=text.strip(), exit_code=0, expect_string=matched)

    async def _kill_foreground_job(self, box: Sandbox) -> None:
        """Spare bash itself, which may only be slow to show its prompt."""
        terminal = self._open()
        fields = (await box.read_file(f"/proc/{terminal.pid}/stat")).rpartition(b")")[2].split()
        if fields[5:6] != [str(terminal.pid).encode()]:
            await terminal.signal(signal.SIGKILL)

    async def _settle(self) -> str:
        """Back at the shell: turn off any echo that a program left on, and read past all earlier prompts."""
        return (await self._command("stty -echo", (), _PROMPT_SECONDS)).text

    async def _command(self, script: str, expect: Sequence[str], timeout: float | None) -> SessionReply:
        """Type a script as one line of plain ASCII, so that it holds no key and brings one prompt."""
        self._number += 1
        quoted = _NOT_PLAIN.sub(lambda match: b"\\x%02x" % match[0][0], script.encode(errors="replace"))
        line = b"__farhand_number=%d; \\builtin eval -- $'%b'\n" % (self._number, quoted)
        return await self._read(expect, self._number, timeout, line)

    async def _read(
        self, expect: Sequence[str], number: int | None, timeout: float | None, keys: bytes = b""
    ) -> SessionReply:
        terminal = self._open()
        try:
            async with asyncio.timeout(timeout):
                await terminal.write(keys)
                while not (reply := self._output.take(expect, number)):
                    if not (data := await terminal.stdout.receive()):
                        raise SessionNotInitializedError("The session's bash has exited, or could not start.")
                    self._output.append(data)
        except TimeoutError:
            raise CommandTimeoutError(f"The session's bash gave no prompt within {timeout} s.") from None
        return reply

    def _open(self) -> Terminal:
        if self._terminal is None:
            raise SessionNotInitializedError("The session has not started.")
        return self._terminal


async def _check_syntax(box: Sandbox, script: str) -> None:
    done = await box.run(["bash", "-n"], stdin=script.encode(errors="replace"))
    if done.exit_code and done.spawn_errno is None:
        stdout, stderr = (data.decode(errors="backslashreplace") for data in (done.stdout, done.stderr))
        raise BashIncorrectSyntaxError(
            f"The command {script!r} is not valid bash:\n{stderr}",
            extra_info={"bash_stdout": stdout, "bash_stderr": stderr},
        )
