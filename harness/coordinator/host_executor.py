"""The operation manager that runs host tools, in this process.

It has a boot id as a sandbox does, and a new one each time that a session is opened. An operation names
the boot that it was made for, so one that a crash cut short is interrupted, and never starts again.
"""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterable, AsyncIterator, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from harness.text import valid_unicode
from harness.tools.host import HostTool, ToolError
from harness.tools.translator import ON_HOST, Translator
from sandbox_agent.manager import Detach, Listener
from sandbox_agent.shared.failure import failure
from sandbox_agent.state import OperationState
from sandbox_agent.wire import sandbox_pb2 as wire

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class _Job:
    state: OperationState
    task: asyncio.Task[wire.Update]
    listeners: set[Listener] = field(default_factory=set)


class HostExecutor:
    """Runs each operation of the given `HostTool`s at most once. It ignores tools of other kinds."""

    def __init__(self, tools: Iterable[Translator] = ()) -> None:
        self.boot_id = ON_HOST + secrets.token_hex(8)
        self._tools: dict[str, HostTool[Any]] = {t.name: t for t in tools if isinstance(t, HostTool)}
        self._jobs: dict[str, _Job] = {}
        self._acknowledged: set[str] = set()

    def submit(
        self, operation: wire.Operation, listener: Listener, offsets: wire.Offsets | None = None
    ) -> Detach:
        """Start the operation, or attach to its first run. All output comes with the result."""
        if refusal := self._refusal(operation):
            listener(wire.Update(id=operation.id, result=refusal))
            return lambda: None
        if (job := self._jobs.get(operation.id)) is None:
            state = OperationState.of(operation, wire.Update(started=wire.Started()))
            job = self._jobs[operation.id] = _Job(state, asyncio.create_task(self._run(operation)))
            job.task.add_done_callback(lambda _: self._finish(job))
        job.listeners.add(listener)
        listener(job.state.snapshot())
        return partial(job.listeners.discard, listener)

    def cancel(self, operation_id: str) -> None:
        """Cancel the operation's task, once only, so that it can clean up."""
        if (job := self._jobs.get(operation_id)) and not job.task.cancelling():
            job.task.cancel()

    def acknowledge(self, operation_id: str) -> None:
        """Drop a result that is stored."""
        if (job := self._jobs.get(operation_id)) and job.state.result is not None:
            del self._jobs[operation_id]
            self._acknowledged.add(operation_id)

    async def feed(self, operation_id: str, chunks: AsyncIterable[bytes]) -> None:
        """Return at once: no operation of a tool is streamed."""

    async def fetch(
        self, operation_id: str, stream: wire.Stream.ValueType = wire.STREAM_STDOUT
    ) -> AsyncIterator[bytes]:
        """Yield nothing: no operation of a tool is streamed."""
        return
        yield

    async def aclose(self) -> None:
        """Cancel all that runs, and wait for it to end."""
        for operation_id in self._jobs:
            self.cancel(operation_id)
        await asyncio.gather(*(job.task for job in self._jobs.values()), return_exceptions=True)

    def _refusal(self, operation: wire.Operation) -> wire.Result | None:
        if operation.boot_id != self.boot_id:
            return failure(
                wire.FAILURE_KIND_INTERRUPTED, "The host has restarted. The operation may have run."
            )
        if operation.id in self._acknowledged:
            return failure(wire.FAILURE_KIND_EXPIRED, "This operation has run, and its result is gone.")
        if operation.command.script not in self._tools:
            return failure(wire.FAILURE_KIND_UNSUPPORTED, "The host has no such tool. Nothing ran.")
        return None

    async def _run(self, operation: wire.Operation) -> wire.Update:
        name = operation.command.script
        try:
            data, exit_code = valid_unicode(await self._tools[name].execute(operation)).encode(), 0
        except ToolError as error:
            data, exit_code = valid_unicode(str(error)).encode(), 1
        except Exception as error:
            # Its message may hold the host's secrets, so it goes to the log and not to the model.
            logger.exception("The host tool %s raised", name)
            message = f"the tool {name} raised {type(error).__name__}. It may have run in part."
            return wire.Update(result=failure(wire.FAILURE_KIND_INTERNAL, message))
        result = wire.Result(command=wire.CommandResult(exit_code=exit_code, stdout_bytes=len(data)))
        return wire.Update(output=[wire.Output(stream=wire.STREAM_STDOUT, data=data)], result=result)

    def _finish(self, job: _Job) -> None:
        cancelled = wire.Update(result=failure(wire.FAILURE_KIND_CANCELLED, "The operation was cancelled."))
        job.state.apply(cancelled if job.task.cancelled() else job.task.result())
        update = job.state.snapshot()
        update.ClearField("started")
        for listener in list(job.listeners):
            listener(update)
