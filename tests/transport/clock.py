"""An event loop whose clock jumps to the next timer whenever nothing is ready to run."""

import asyncio
import selectors


class DeadlockError(Exception):
    """Every task waits, and no timer is set."""


class _Jumps(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        if timeout is None:
            raise DeadlockError
        self.now += timeout
        return []


class VirtualClockLoop(asyncio.SelectorEventLoop):
    """Does no I/O, and cannot be woken by a thread."""

    def __init__(self):
        self._jumps = _Jumps()
        super().__init__(self._jumps)

    def time(self):
        return self._jumps.now


def run_virtually(coroutine):
    """Run a coroutine. An error in a callback, which asyncio would only log, is raised."""
    problems = []
    with asyncio.Runner(loop_factory=VirtualClockLoop) as runner:
        runner.get_loop().set_exception_handler(lambda _, context: problems.append(context))
        result = runner.run(coroutine)
    assert not problems, problems
    return result
