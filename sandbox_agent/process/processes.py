"""Starts, reaps and kills the agent's children. Nothing else in the agent may wait for a process."""

import asyncio
import fcntl
import os
import signal
import subprocess
import termios
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, chdir, contextmanager, suppress
from typing import TYPE_CHECKING, Self

from sandbox_agent.process.child import ChildProcess
from sandbox_agent.process.pipes import open_pipes
from sandbox_agent.process.tags import ProcessTags
from sandbox_agent.process.users import User

if TYPE_CHECKING:
    from sandbox_agent.process.pseudo_terminal import PseudoTerminal

_KILL_SECONDS = 5.0
"""How long to wait for killed processes to go. One that is stuck in the kernel may never."""


class ProcessManager:
    """Owns the agent's children. Use it as an async context manager, on the main thread's event loop.

    Leaving the block kills every process that it started, and their descendants.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.is_init = os.getpid() == 1
        """The agent is PID 1 of a container, and not a guest on someone's machine."""
        self._children: dict[int, ChildProcess] = {}
        self.tags = ProcessTags()
        self._spawn_lock = asyncio.Lock()

    async def __aenter__(self) -> Self:
        self._loop.add_signal_handler(signal.SIGCHLD, self._reap)
        # Hundreds of exits at once fill the loop's wake-up socket. That is harmless: one call reaps them all.
        signal.set_wakeup_fd(signal.set_wakeup_fd(-1), warn_on_full_buffer=False)
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            if not self.is_init:  # When PID 1 ends, the kernel does this.
                await self._kill(self.tags.issued, list(self._children.values()))
        finally:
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
        terminal: "PseudoTerminal | None" = None,
    ) -> ChildProcess:
        """Start a program in a session of its own, on a terminal or with pipes.

        With pipes and without `stdin`, it reads /dev/null.
        """
        with _entered(cwd, user) as child_cwd, user.impersonate():
            ours, theirs = terminal.ends() if terminal else open_pipes(stdin=stdin, merge_output=merge_output)
            try:
                tag = self.tags.new()
                with self.tags.inherited(tag):
                    process = subprocess.Popen(
                        argv,
                        stdin=subprocess.DEVNULL if theirs.stdin is None else theirs.stdin,
                        stdout=theirs.stdout,
                        stderr=theirs.stderr or theirs.stdout,
                        cwd=child_cwd,
                        env=env,
                        start_new_session=True,
                        preexec_fn=_take_terminal if terminal else None,
                    )
            except BaseException:
                ours.close()
                raise
            finally:
                theirs.close()
            with suppress(OSError):
                self.tags.set_hard_limit(process.pid, tag)
        process.returncode = 0  # Or subprocess would try to reap it.
        if self.is_init:
            _offer_to_oom_killer(process.pid)
        child = self._children[process.pid] = ChildProcess(
            ours.stdin, ours.stdout, ours.stderr, process.pid, tag
        )
        return child

    async def wait_to_spawn(self) -> None:
        """Let one spawn happen in each pass of the event loop.

        A spawn costs more with each open pipe, so in a burst the commands that have ended are cleared first.
        """
        await self._spawn_lock.acquire()
        self._loop.call_soon(self._spawn_lock.release)

    async def kill(self, child: ChildProcess, tags: range | None = None) -> None:
        """Kill a child and all that bears its tag, or else one of `tags`, and wait until they are gone."""
        await self._kill(tags or range(child.tag, child.tag + 1), [child])

    async def kill_largest_tree(self, at_least: int) -> None:
        """Kill the tree that has the most threads, if it has this many."""
        sizes: Counter[int] = Counter()
        for process in self.tags.find(self.tags.issued):
            sizes[process.tag] += process.threads
        for tag, size in sizes.most_common(1):
            if size >= at_least:
                await self._kill(range(tag, tag + 1), [])

    async def _kill(self, tags: range, children: list[ChildProcess]) -> None:
        deadline = self._loop.time() + _KILL_SECONDS
        while self._loop.time() < deadline:
            # Once a child is reaped its number may be another's.
            groups = {child.pid for child in children if child.status is None}
            for group in groups:
                _kill_group(group)
            # A whole group dies in one step, which a loop of forks cannot outrun.
            for process in self.tags.find(tags):
                groups.add(process.group)
                _kill_group(process.group)
            if not groups:
                return
            await asyncio.sleep(0.002)

    def _reap(self) -> None:
        # Only PID 1 inherits orphans. Elsewhere, other children of this process are not ours to take.
        for wanted in [(os.P_ALL, 0)] if self.is_init else [(os.P_PID, pid) for pid in self._children]:
            with suppress(ChildProcessError):
                while ended := os.waitid(*wanted, os.WEXITED | os.WNOHANG):
                    if child := self._children.pop(ended.si_pid, None):
                        exited = ended.si_code == os.CLD_EXITED
                        child.end(ended.si_status if exited else -ended.si_status)


def _take_terminal() -> None:
    """Make stdin the controlling terminal. This runs between fork and exec, so it must take no lock."""
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)


@contextmanager
def _entered(cwd: str, user: User) -> Iterator[str | None]:
    """Enter a directory for another user, who as in Docker needs no access to it.

    Yields the directory that the child must still enter by itself, if any.
    """
    with ExitStack() as stack:
        remaining: str | None = cwd
        if user.differs_from_agent:
            with suppress(OSError):
                stack.enter_context(chdir(cwd))
                remaining = None
        yield remaining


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
