"""Starts, reaps and kills the agent's children. Nothing else in the agent may wait for a process.

A process group loses any descendant that calls setsid, and a variable any that clears its environment.
So each child is marked with a number of its own as its limit on file locks, which Linux no longer
enforces, which every descendant inherits, and which /proc shows.
"""

import asyncio
import os
import resource
import signal
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from sandbox_agent.users import User

_RLIMIT_LOCKS = 10
_MARKS = 1 << 36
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
        self._own_locks = resource.getrlimit(_RLIMIT_LOCKS) if sys.platform == "linux" else (-1, -1)
        # Agents on one host must not share marks, and one that a marked command started can only go lower.
        ceiling = self._own_locks[1] if self._own_locks[1] > 4 * _MARKS else 1 << 62
        self._first_mark = ceiling // 2 + int.from_bytes(os.urandom(8)) % (ceiling // 2 - _MARKS)
        self._next_mark = self._first_mark

    async def __aenter__(self) -> Self:
        self._loop.add_signal_handler(signal.SIGCHLD, self._reap)
        return self

    async def __aexit__(self, *_: object) -> None:
        if not self.is_init:  # When PID 1 ends, the kernel does this.
            await self._kill(
                range(self._first_mark, self._next_mark), [c for _, c in self._children.values()]
            )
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
        mark = self._next_mark
        self._next_mark += 1
        pipes: list[tuple[int, int]] = []
        try:
            # The pipes are made as the user too, or it could not reopen them as /dev/stdout.
            with user.assumed(), self._marking(mark):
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
                if sys.platform == "linux":
                    with suppress(OSError):  # The hard limit too, since `su` resets the soft one.
                        resource.prlimit(process.pid, _RLIMIT_LOCKS, (mark, mark))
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
        for process in _marked(range(self._first_mark, self._next_mark)):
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
            for process in _marked(marks):
                groups.add(process.group)
                _kill_group(process.group)
            if not groups:
                return
            await asyncio.sleep(0.002)

    @contextmanager
    def _marking(self, mark: int) -> Iterator[None]:
        """A child inherits its mark, since one set afterwards would miss what it forks at once."""
        hard = self._own_locks[1]
        if sys.platform != "linux" or 0 <= hard < mark:
            yield
            return
        resource.setrlimit(_RLIMIT_LOCKS, (mark, hard))
        try:
            yield
        finally:
            resource.setrlimit(_RLIMIT_LOCKS, self._own_locks)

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


class _Marked(NamedTuple):
    mark: int
    group: int
    threads: int


def _marked(marks: range) -> Iterator[_Marked]:
    """The living processes that bear one of these marks."""
    if sys.platform != "linux":
        return
    for name in filter(str.isdecimal, os.listdir("/proc")):
        try:
            with open(f"/proc/{name}/limits", "rb", buffering=0) as file:
                limits = file.read(4096).partition(b"Max file locks")[2].split(maxsplit=2)[:2]
            if not (found := [int(limit) for limit in limits if limit.isdigit() and int(limit) in marks]):
                continue
            with open(f"/proc/{name}/stat", "rb", buffering=0) as file:
                fields = file.read(4096).rpartition(b")")[2].split()
            state, group, threads = fields[0], int(fields[2]), int(fields[17])
        except (OSError, IndexError):
            continue
        # A process whose first thread has ended shows as a zombie while the others run.
        # A child is in the agent's group for an instant, and one that is being reaped is in none.
        if (state != b"Z" or threads > 1) and group > 1 and group != os.getpgrp():
            yield _Marked(found[-1], group, threads)


def _offer_to_oom_killer(pid: int) -> None:
    """Many small hogs are each smaller than the agent, which the kernel would otherwise pick first."""
    with suppress(OSError):
        descriptor = os.open(f"/proc/{pid}/oom_score_adj", os.O_WRONLY)
        try:
            os.write(descriptor, b"1000")
        finally:
            os.close(descriptor)
