"""The ViewImage operation: hands each picture to a decoder process, which is kept for the next."""

import asyncio
import errno
import os
import signal
import sys
from contextlib import suppress
from weakref import WeakKeyDictionary

from sandbox_agent.jobs.job import LocalJob
from sandbox_agent.operations.context import OperationContext
from sandbox_agent.process.pipes import read_some, write_all
from sandbox_agent.process.processes import ProcessManager
from sandbox_agent.process.users import User
from sandbox_agent.shared.failure import OperationFailedError
from sandbox_agent.shared.pictures import picture_limits
from sandbox_agent.wire import sandbox_pb2 as wire

IDLE_SECONDS = 60.0
DECODE_SECONDS = 60.0
_DECODERS = 2
"""Enough that one slow picture does not hold up the rest, and few enough to bound their memory."""
_MAX_PATH_BYTES = 4096

_pools: "WeakKeyDictionary[ProcessManager, _Pool]" = WeakKeyDictionary()


async def view_image(job: LocalJob, context: OperationContext) -> wire.Result:
    """Decode a picture file, and return it within the requested limits."""
    asked = job.operation.view_image
    max_side, max_bytes = picture_limits(asked)
    request = wire.ViewImage(path=context.path(asked.path), max_side=max_side, max_bytes=max_bytes)
    if len(request.path.encode()) > _MAX_PATH_BYTES:
        raise OSError(errno.ENAMETOOLONG, os.strerror(errno.ENAMETOOLONG))
    pool = _pools.setdefault(context.processes, _Pool())
    return await pool.decode(context.processes, context.user(job.operation), request)


class _DiedError(OperationFailedError):
    """The decoder ended with no answer."""


class _Decoder:
    def __init__(self, processes: ProcessManager, user: User) -> None:
        self.user = user
        argv = [sys.executable, "-I", "-m", "sandbox_agent.pictures.decoder"]
        self.child = processes.spawn(argv, user=user, cwd="/", env={}, stdin=True)

    async def ask(self, request: wire.ViewImage) -> wire.Result:
        try:
            async with asyncio.timeout(DECODE_SECONDS):
                if (answer := await self._exchange(request.SerializeToString())) is None:
                    message = f"The decoder for {request.path} {await self._cause_of_death()}."
                    raise _DiedError(wire.FAILURE_KIND_BAD_CONTENT, message)
        except TimeoutError:
            message = f"{request.path} was not decoded within {DECODE_SECONDS:g} seconds."
            raise OperationFailedError(wire.FAILURE_KIND_BAD_CONTENT, message) from None
        return wire.Result.FromString(answer)

    async def _exchange(self, request: bytes) -> bytes | None:
        assert self.child.stdin is not None
        with suppress(BrokenPipeError):
            await write_all(self.child.stdin, len(request).to_bytes(4) + request)
        answer = bytearray()
        while len(answer) < 4 + int.from_bytes(answer[:4]):
            if not (piece := await read_some(self.child.stdout)):
                return None
            answer += piece
        return bytes(answer[4:])

    async def _cause_of_death(self) -> str:
        status = await self.child.wait()
        if status == -signal.SIGKILL:
            return "was killed, most likely because the picture needs more memory than the sandbox has"
        if status < 0:
            return f"died of signal {-status}; the file may be damaged"
        assert self.child.stderr is not None
        said = await read_some(self.child.stderr)
        return f"ended with status {status}: {said[-500:].decode(errors='replace').strip()}"


class _Pool:
    def __init__(self) -> None:
        self._slots = asyncio.Semaphore(_DECODERS)
        self._idle: dict[_Decoder, asyncio.TimerHandle] = {}

    async def decode(self, processes: ProcessManager, user: User, request: wire.ViewImage) -> wire.Result:
        async with self._slots:
            if warm := next((decoder for decoder in reversed(self._idle) if decoder.user == user), None):
                self._idle.pop(warm).cancel()
                with suppress(_DiedError):  # A command may have killed it while it waited.
                    return await self._use(processes, warm, request)
            return await self._use(processes, _Decoder(processes, user), request)

    async def _use(
        self, processes: ProcessManager, decoder: _Decoder, request: wire.ViewImage
    ) -> wire.Result:
        try:
            result = await decoder.ask(request)
        except BaseException:
            decoder.child.close()
            await processes.kill(decoder.child)
            raise
        if len(self._idle) == _DECODERS:
            self._retire(next(iter(self._idle)))
        self._idle[decoder] = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._retire, decoder)
        return result

    def _retire(self, decoder: _Decoder) -> None:
        self._idle.pop(decoder).cancel()
        decoder.child.close()  # It exits at the end of its input.
