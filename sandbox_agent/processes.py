"""Starts, reaps and kills the agent's children. Nothing else in the agent may wait for a process."""

import asyncio
import os
import signal
import subprocess
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self

from sandbox_agent.marks import Marks
from sandbox_agent.users import User

_PASSES_TO_ANSWER = 4
"""Of the event loop, from a process's end until gRPC has its command's result."""
_KILL_SECONDS = 5.0
"""How long to wait for killed processes to go. One that is stuck in the kernel may never."""


@dataclass(slots=True, eq=False)
class Child:
    pid: int
    mark: int
    stdin: int | None
    stdout: int
    stderr: int | None
    """The agent's ends of the pipes: descriptors that never block, and that the caller closes."""
    status: int | None = None
    """Its exit code, or the signal that it died of, negated."""
    exited: asyncio.Event = field(default_factory=asyncio.Event)

    async def wait(self) -> int:
        while self.status is None:
            await self.exited.wait()
        return self.status

    def close_stdin(self) -> None:
        if self.stdin is not None:
            os.close(self.stdin)
            self.stdin = None

    def close(self) -> None:
        for descriptor in (self.stdin, self.stdout, self.stderr):
            if descriptor is not None:
                os.close(descriptor)


class Processes:
    """Use it as a context manager, on the main thread's event loop."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.is_init = os.getpid() == 1
        """The agent is PID 1 of a container, and not a guest on someone's machine."""
        self._children: dict[int, tuple[subprocess.Popen[bytes], Child]] = {}
        self._marks = Marks()
        self._chores: list[Callable[[], None]] = []

    async def __aenter__(self) -> Self:
        self._loop.add_signal_handler(signal.SIGCHLD, self._notice_exit)
        return self

    async def __aexit__(self, *_: object) -> None:
        if not self.is_init:  # When PID 1 ends, the kernel does this.
            await self._kill(self._marks.given, [c for _, c in self._children.values()])
        self._loop.remove_signal_handler(signal.SIGCHLD)

    def spawn(
        self,
        argv: Sequence[str],
        *,
        user: User,
        cwd: str,
        env: Mapping[str, str],
        stdin: bool = False,
        merge_output: bool = False,
    ) -> Child:
        """Start a program in a session of its own, with pipes. Without `stdin` it reads /dev/null."""
        pipes: list[tuple[int, int]] = []
        try:
            # The pipes are made as the user too, or it could not reopen them as /dev/stdout.
            with user.assumed(), self._marks.new() as mark:
                for _ in range(1 + (not merge_output) + stdin):
                    pipes.append(os.pipe())
                if stdin:
                    pipes[-1] = pipes[-1][::-1]
                process = subprocess.Popen(
                    argv,
                    stdin=pipes[-1][1] if stdin else subprocess.DEVNULL,
                    stdout=pipes[0][1],
                    stderr=pipes[not merge_output][1],
                    cwd=cwd,
                    env=env,
                    start_new_session=True,
                )
                self._marks.fix(process.pid, mark)
        except BaseException:
            for ours, _theirs in pipes:
                os.close(ours)
            raise
        finally:
            for _ours, theirs in pipes:
                os.close(theirs)
        for ours, _theirs in pipes:
            os.set_blocking(ours, False)
        if self.is_init:
            _offer_to_oom_killer(process.pid)
        child = Child(
            process.pid,
            mark,
            stdin=pipes[-1][0] if stdin else None,
            stdout=pipes[0][0],
            stderr=None if merge_output else pipes[1][0],
        )
        self._children[child.pid] = (process, child)
        return child

    def afterwards(self, chore: Callable[[], None]) -> None:
        """Put off work that no result waits for, until the result in hand has left.

        A timer would not do: its millisecond would put the work in the middle of the next command.
        """
        self._chores.append(chore)
        if len(self._chores) == 1:
            self._do_chores(_PASSES_TO_ANSWER)

    async def kill(self, child: Child) -> None:
        """Kill a child and all that descends from it, and wait until they are gone."""
        await self._kill(range(child.mark, child.mark + 1), [child])

    async def kill_largest_tree(self, at_least: int) -> None:
        """Kill the tree that has the most threads, if it has this many."""
        sizes: Counter[int] = Counter()
        for process in self._marks.find(self._marks.given):
            sizes[process.mark] += process.threads
        for mark, size in sizes.most_common(1):
            if size >= at_least:
                await self._kill(range(mark, mark + 1), [])

    async def _kill(self, marks: range, children: list[Child]) -> None:
        deadline = self._loop.time() + _KILL_SECONDS
        while self._loop.time() < deadline:
            # Once a child is reaped its number may be another's.
            groups = {child.pid for child in children if child.status is None}
            for group in groups:
                _kill_group(group)
            # A whole group dies in one step, which a loop of forks cannot outrun.
            for process in self._marks.find(marks):
                groups.add(process.group)
                _kill_group(process.group)
            if not groups:
                return
            await asyncio.sleep(0.002)

    def _do_chores(self, passes_left: int) -> None:
        if passes_left:
            self._loop.call_soon(self._do_chores, passes_left - 1)
            return
        chores, self._chores = self._chores, []
        for chore in chores:
            self._loop.call_soon(chore)

    def _notice_exit(self) -> None:
        """Reaping takes the kernel a while, so the first child to have ended is announced before that."""
        self._collect(os.WNOWAIT)
        self.afterwards(self._collect)

    def _collect(self, peek: int = 0) -> None:
        # Only PID 1 inherits orphans. Elsewhere, other children of this process are not ours to take.
        for wanted in [(os.P_ALL, 0)] if self.is_init else [(os.P_PID, pid) for pid in self._children]:
            with suppress(ChildProcessError):
                while ended := os.waitid(*wanted, os.WEXITED | os.WNOHANG | peek):
                    if ended.si_pid in self._children:
                        process, child = self._children[ended.si_pid]
                        exited = ended.si_code == os.CLD_EXITED
                        child.status = process.returncode = ended.si_status if exited else -ended.si_status
                        child.exited.set()
                    if peek:
                        break
                    self._children.pop(ended.si_pid, None)


def _kill_group(group: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)


def _offer_to_oom_killer(pid: int) -> None:
    """Many small hogs are each smaller than the agent, which the kernel would otherwise pick first."""
    with suppress(OSError):
        descriptor = os.open(f"/proc/{pid}/oom_score_adj", os.O_WRONLY)
        try:
            os.write(descriptor, b"1000")
        finally:
            os.close(descriptor)
