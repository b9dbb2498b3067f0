"""Sends a running command's output where its operation asked: to the host, whole or cut, and to a log."""

import asyncio
from functools import partial

from sandbox_agent.jobs.job import Job
from sandbox_agent.operations.command.logs import Log, Logs
from sandbox_agent.process.child import Child
from sandbox_agent.process.pipes import Pump
from sandbox_agent.process.users import User
from sandbox_agent.wire import sandbox_pb2 as wire

LOG_AFTER_SECONDS = 0.1


class Recorder:
    def __init__(self, job: Job, child: Child, logs: Logs, user: User) -> None:
        command = job.operation.command
        self._job = job
        self._pid = child.pid
        self._open_log = partial(logs.open, user, command.log_bytes)
        self._log: Log | None = None
        self._unlogged = bytearray()
        self._wants_log = bool(command.log_bytes)
        self._pumps = [
            Pump(descriptor, partial(self._take, stream), job.streams.get(stream))
            for stream, descriptor in ((wire.STREAM_STDOUT, child.stdout), (wire.STREAM_STDERR, child.stderr))
            if descriptor is not None
        ]
        self._timer: asyncio.TimerHandle | None = None
        if self._wants_log:
            self._timer = asyncio.get_running_loop().call_later(LOG_AFTER_SECONDS, self._start_log)
        else:
            self._job.started(self._pid)

    def finish(self, result: wire.CommandResult) -> None:
        for pump in self._pumps:
            pump.finish()
        if self._timer:
            self._timer.cancel()
        if self._log:
            self._log.close()
            result.log_path = self._log.path
            result.log_truncated = self._log.truncated
        outputs = self._job.streams or self._job.captured
        result.stdout_bytes = outputs[wire.STREAM_STDOUT].size
        result.stderr_bytes = outputs[wire.STREAM_STDERR].size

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
