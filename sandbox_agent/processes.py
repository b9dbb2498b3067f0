"""Starts, reaps and kills the agent's children. Nothing else in the agent may wait for a process."""

import asyncio
import os
import signal
import subprocess
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self

from sandbox_agent.marks import Marks
from sandbox_agent.users import User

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

    async def __aenter__(self) -> Self:
        self._loop.add_signal_handler(signal.SIGCHLD, self._reap)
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

    def _reap(self) -> None:
        # Only PID 1 inherits orphans. Elsewhere, other children of this process are not ours to take.
        for wanted in (-1,) if self.is_init else list(self._children):
            with suppress(ChildProcessError):
                while (ended := os.waitpid(wanted, os.WNOHANG))[0]:
                    if ended[0] in self._children:
                        process, child = self._children.pop(ended[0])
                        child.status = process.returncode = os.waitstatus_to_exitcode(ended[1])
                        child.exited.set()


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
