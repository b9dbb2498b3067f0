"""Makes shells by forking, for commands that come faster than bash can be loaded.

To load and link bash costs up to twice what a fork of it does. A subshell will not do for a command, since
its `$$` is its parent's. But when bash is asked to run a file that the kernel cannot, its fork forgets all
state and starts again, as `bash FILE ARGUMENT`. The file here is named `+c`, which bash takes for `-c`.

So one bash, the parent, forks a brood of shells and exits. The agent, which is PID 1, inherits them, and
only then lets them start again. Each has its own pid, process group, mark and pipes.

Bash cannot start a session, so a brood shares one. It is lent to one command at a time, and to no more once
a command has left a process in it. No command ever shares its session with another.
"""

import asyncio
import os
import re
import shlex
import signal
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from sandbox_agent.child import Child
from sandbox_agent.operations.command.launch import SCRATCH, Launch
from sandbox_agent.pipes import READ_BYTES, Ends, open_pipes, write_all
from sandbox_agent.processes import Processes

SIZE = 16
BYTES = SIZE << 19
"""About the memory that a brood takes."""
_LIFE_SECONDS = 0.5
_HATCH_SECONDS = 0.02
_LOAN_SECONDS = 0.004
"""About how long it takes until a brood is ready, and until a quick command gives it back."""

_READ_AT_START = ("BASH", "SHELLOPTS", "POSIXLY_CORRECT", "PWD", "OLDPWD")
"""How the names begin of variables that would act on the parent, or not come through it unchanged."""
_SEES_FORK = re.compile(r"\$\{?[$!]|\bset\s[-+\w\s]{0,40}x")
"""In a fork `$$` is not the session's id, `$!` starts as a sibling's pid, and a trace has one more +."""
_LONGEST_SCRIPT = 4096


def can_fork(launch: Launch) -> bool:
    if "\n" in launch.cwd + dict(launch.env)["PATH"]:  # In the stub, it would shift line numbers.
        return False
    return not any(name.startswith(_READ_AT_START) for name, _ in launch.env)


def suits_fork(script: str) -> bool:
    return len(script) <= _LONGEST_SCRIPT and not _SEES_FORK.search(script)


class Brood:
    def __init__(self, processes: Processes, shell: str, launch: Launch, *, is_first: bool) -> None:
        """For the first, the parent checks that `+c` works, as it does not from a `noexec` mount."""
        self._is_first = is_first
        self._processes = processes
        self._shell = shell
        self._launch = launch
        self._clock = asyncio.get_running_loop().time
        self._waiting: deque[Child] = deque()
        self._loan: asyncio.Future[Child] | None = None
        self._lent_at = 0.0
        self._was_quick = True
        self.is_hatched = False
        self.is_barren = False
        """This bash cannot fork shells, or not with this launch."""
        self.due = self._clock() + _HATCH_SECONDS
        """By when it is likely to have a shell to give."""

    @property
    def left(self) -> int:
        return len(self._waiting)

    def take(self) -> Child | None:
        if self._loan is None or self._loan.done():
            return None
        self._loan.set_result(child := self._waiting.popleft())
        self._lent_at = self._clock()
        self.due = self._lent_at + (_LOAN_SECONDS if self._was_quick else 0)
        return child

    async def live(self, on_offer: Callable[[], None]) -> None:
        """Hatch, and offer one shell after another. Those that nobody takes in time are dismissed."""
        try:
            with suppress(OSError):  # The timeout is one too.
                async with asyncio.timeout(_LIFE_SECONDS):
                    await self._lend(await self._hatch(), on_offer)
        finally:
            while self._waiting:
                self._waiting.pop().dismiss()

    async def _lend(self, session: int, on_offer: Callable[[], None]) -> None:
        self.is_hatched = True
        lent: Child | None = None
        while self._waiting:
            # One at a time: to start them all again would keep the agent from a CPU for milliseconds.
            await _send(self._waiting[0], b"\n")
            if lent:
                await lent.wait()
                self._was_quick = self._clock() - self._lent_at < _LOAN_SECONDS
                await asyncio.sleep(0)  # Its result leaves first.
                if self._processes.has_strays(session):
                    return
            self._loan = asyncio.get_running_loop().create_future()
            on_offer()
            lent = await self._loan

    async def _hatch(self) -> int:
        """Fill the brood, and return its session."""
        marks = [self._processes.marks.new() for _ in range(SIZE)]
        unclaimed: deque[Ends] = deque()
        try:
            parent, script = self._start_parent(unclaimed)
            pids = await _run_parent(parent, script)
            if len(pids) == SIZE and all(map(bytes.isdigit, pids)):
                with self._launch.user.assumed():
                    for pid, mark in zip(pids, marks, strict=True):
                        self._waiting.append(self._processes.adopt(int(pid), mark, unclaimed[0]))
                        unclaimed.popleft()
            else:  # A warning, say of a locale that is missing, is one that each command should get.
                self.is_barren = await parent.wait() >= 0
            return parent.pid
        finally:
            for ends in unclaimed:
                ends.close()

    def _start_parent(self, ours: deque[Ends]) -> tuple[Child, str]:
        theirs: list[Ends] = []
        try:
            with self._launch.user.assumed():
                for _ in range(SIZE):
                    near, far = open_pipes(stdin=True, merge_output=self._launch.merge_output)
                    ours.append(near)
                    theirs.append(far)
            passed = [descriptor for ends in theirs for descriptor in ends.descriptors]
            here = self._launch._replace(cwd=os.path.dirname(__file__), merge_output=True)
            parent = here.spawn(self._processes, [self._shell], piped=True, pass_fds=passed)
            return parent, _parent_script(self._launch, theirs, self._is_first)
        finally:
            for ends in theirs:
                ends.close()


async def _run_parent(parent: Child, script: str) -> list[bytes]:
    """The words that it prints."""
    try:
        await _send(parent, os.fsencode(script))
        await parent.wait()
        return os.read(parent.stdout, READ_BYTES).split()
    finally:
        parent.close()
        if parent.status is None:
            os.kill(parent.pid, signal.SIGKILL)


async def _send(shell: Child, data: bytes) -> None:
    assert shell.stdin is not None
    await write_all(shell.stdin, data)


def _parent_script(launch: Launch, pipes: list[Ends], is_first: bool) -> str:
    """It prints the pids. It sets no variable that a launch might export."""
    standard = " ".join(f"{ends.stdin} {ends.stdout} {ends.stderr or ends.stdout}" for ends in pipes)
    closing = " ".join(f"{descriptor}<&-" for ends in pipes for descriptor in ends.descriptors)
    steps = [
        # Before 5.2, a subshell forks again for its last command. A later version is yet to be tried.
        "[[ $BASH_VERSION == 5.[23].* ]] || exit",
        "set -m",  # Each fork leads a process group.
        "unset PATH",  # Only then does bash take the name as it stands.
        # In a subshell, or bash 5.3 would remember the file as "./+c".
        "(+c 'exit 7'); (($? == 7)) || exit" if is_first else ":",
        f"{SCRATCH}={shlex.quote(_stub(launch))}",
        f"set -- {standard}",
        f'while (($#)); do (read _ && +c "${SCRATCH}") <&$1 >&$2 2>&$3 {closing} & shift 3; done',
        "jobs -p",
        "exit\n",
    ]
    return "; ".join(steps)


def _stub(launch: Launch) -> str:
    """Undoes what the parent did. The folder is entered last, since a command may yet replace it."""
    path = shlex.quote(dict(launch.env)["PATH"])
    enter = f"cd -P {shlex.quote(launch.cwd)} 2>&- && unset OLDPWD && export OLDPWD"
    return f"export PATH={path}; BASH_SUBSHELL=0; {launch.stub(enter)}"
