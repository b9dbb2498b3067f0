"""Reads a running command's output, and passes it to its job and, if one was asked for, to a log file."""

import asyncio
from functools import partial

from sandbox_agent.jobs.job import LocalJob
from sandbox_agent.operations.command.logs import LogFile, LogStore
from sandbox_agent.process.child import ChildProcess
from sandbox_agent.process.pipes import PipeReader
from sandbox_agent.process.users import User
from sandbox_agent.wire import sandbox_pb2 as wire

LOG_AFTER_SECONDS = 0.1


class OutputRecorder:
    """Reads a process's stdout and stderr from now until `finish`.

    A log is opened only for a command that is slow or prints more than its head holds. With a `delay`, output
    waits in the pipes for that many seconds, or until `finish`.
    """

    def __init__(
        self, job: LocalJob, child: ChildProcess, logs: LogStore, user: User, *, delay: float = 0
    ) -> None:
        command = job.operation.command
        self._job = job
        self._pid = child.pid
        self._open_log = partial(logs.open, user, command.log_bytes)
        self._log: LogFile | None = None
        self._unlogged = bytearray()
        self._wants_log = bool(command.log_bytes)
        self._readers = [
            PipeReader(descriptor, partial(self._take, stream), job.streams.get(stream), deferred=True)
            for stream, descriptor in ((wire.STREAM_STDOUT, child.stdout), (wire.STREAM_STDERR, child.stderr))
            if descriptor is not None
        ]
        if delay:
            asyncio.get_running_loop().call_later(delay, self._watch)
        else:
            self._watch()
        self._timer: asyncio.TimerHandle | None = None
        if self._wants_log:
            self._timer = asyncio.get_running_loop().call_later(LOG_AFTER_SECONDS, self._start_log)
        else:
            self._job.started(self._pid)

    @property
    def tasks(self) -> list[asyncio.Task[None]]:
        """The tasks to stop after `finish`."""
        return [reader.resuming for reader in self._readers if reader.resuming]

    def finish(self, result: wire.CommandResult) -> None:
        """Take the last of the output, and put its sizes and the log's path in the result."""
        for reader in self._readers:
            reader.finish()
        if self._timer:
            self._timer.cancel()
        if self._log:
            self._log.close()
            result.log_path = self._log.path
            result.log_truncated = self._log.truncated
        outputs = self._job.streams or self._job.captured
        result.stdout_bytes = outputs[wire.STREAM_STDOUT].size
        result.stderr_bytes = outputs[wire.STREAM_STDERR].size

    def _watch(self) -> None:
        for reader in self._readers:
            reader.watch()

    def _take(self, stream: wire.Stream.ValueType, data: bytes) -> None:
        if self._job.streams:
            self._job.streams[stream].append(data)
        else:
            self._job.capture(data, stream)
        if stream != wire.STREAM_STDOUT:
            return
        if self._log:
            self._log.write(data)
        elif self._wants_log:
            self._unlogged += data
            if len(self._unlogged) > self._job.operation.command.head_bytes:
                self._start_log()

    def _start_log(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._wants_log = False
        self._log = self._open_log()
        if self._log:
            self._log.write(bytes(self._unlogged))
        self._job.started(self._pid, self._log.path if self._log else "")
        self._unlogged.clear()
