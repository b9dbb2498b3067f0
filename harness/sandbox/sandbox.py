"""The handle on one sandbox."""

import asyncio
import logging
import math
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Self, Unpack

from harness.concurrency import Opening, to_completion
from harness.errors import HarnessError, UsageError
from harness.proxy import ProxyManager, SandboxGoneError, SandboxSilentError
from harness.proxy.watchdog import Silence
from harness.sandbox import transfer
from harness.sandbox.commands import Command, CommandOptions, Completed, command_operation, set_input
from harness.sandbox.egress import Allowlist, EgressServer
from harness.sandbox.engine import (
    FIRST_LEASE,
    Engine,
    Instance,
    OnProgress,
    Pausable,
    Preparing,
    cannot_start_error,
    capabilities_of,
    find_engine,
)
from harness.sandbox.errors import SandboxUnreachableError, StartError
from harness.sandbox.process import Process
from harness.sandbox.snapshots import snapshots_for
from harness.sandbox.spec import Route, SandboxOptions, SandboxSpec
from harness.sandbox.ticket import Ticket
from harness.sandbox.transfer.operations import Sink
from harness.sandbox.transport.calls import Caller, lost_error, unreachable_error
from sandbox_agent.shared.token import token_hash
from sandbox_agent.wire import sandbox_pb2 as wire

logger = logging.getLogger(__name__)

_FILE_FAILURES = (wire.FAILURE_KIND_OS_ERROR, wire.FAILURE_KIND_BAD_CONTENT)


@dataclass(frozen=True, slots=True)
class Hooks:
    """What a sandbox tells, or asks, the process that holds it."""

    progress: OnProgress | None = None
    """Called from a worker thread while an image is pulled or built."""
    ask_host: Callable[[str, int], Awaitable[bool]] | None = None
    """Decides on a host and port that `allow_hosts` does not name."""
    host_refused: Callable[[str, int], None] | None = None
    booting: Callable[[], None] | None = None
    """Called once a new sandbox waits mostly on its engine, so that other work no longer slows it."""


class Sandbox:
    """Get one from `open`, `create` or `attach`. It belongs to the event loop that made it."""

    def __init__(self, ticket: Ticket, engine: Engine, instance: Instance, proxy: ProxyManager) -> None:
        self._ticket = ticket.model_copy(update={"boot_id": ticket.boot_id or proxy.boot_id})
        self._engine = engine
        self._instance = instance
        self._proxy = proxy
        self._caller = Caller(proxy, ticket.id, self._ticket.boot_id)
        self._egress: EgressServer | None = None
        self._processes: set[Process] = set()

    # ---- Life ----

    @classmethod
    @asynccontextmanager
    async def open(
        cls,
        image: str | SandboxSpec | None = None,
        *,
        hooks: Hooks | None = None,
        **options: Unpack[SandboxOptions],
    ) -> AsyncIterator[Self]:
        """A new sandbox for the length of a block, then destroyed, unless it was detached or stopped."""
        box = await cls.create(image, hooks=hooks, **options)
        try:
            yield box
        finally:
            if not box.closed:
                await box.destroy()

    @classmethod
    async def create(
        cls,
        image: str | SandboxSpec | None = None,
        *,
        hooks: Hooks | None = None,
        **options: Unpack[SandboxOptions],
    ) -> Self:
        """A new sandbox that lives until `destroy`, or until its lease ends after `detach`."""
        hooks = hooks or Hooks()
        spec = SandboxSpec.of(image, **options)
        if hooks.ask_host and spec.ask_hosts is None and capabilities_of(spec.engine).isolates:
            spec = spec.model_copy(update={"ask_hosts": True})
        ticket = Ticket.issue(spec)
        engine = find_engine(ticket.spec.engine, ticket.spec.engine_options)
        instance = engine.instance(ticket.id, ticket.spec)
        box = None
        try:
            if isinstance(instance, Preparing):
                await instance.prepare(hooks.progress)
            if hooks.booting:
                hooks.booting()
            async with instance.starting(token_hash(ticket.token), hooks.progress):
                try:
                    box = await cls._connect(ticket, engine, instance, hooks)
                except SandboxGoneError as gone:
                    raise StartError(f"The sandbox did not start: {str(gone).rstrip('.')}.") from gone
        except BaseException:
            await to_completion(_discard(box.detach() if box else instance.close(), engine, ticket.id))
            raise
        logger.debug("Started %r", box)
        return box

    @classmethod
    def attach(
        cls,
        ticket: str,
        *,
        restart: bool = False,
        env: Mapping[str, str] | None = None,
        hooks: Hooks | None = None,
    ) -> Opening[Self]:
        """Reach a sandbox from any process. As a context manager, it detaches at the end.

        With `restart`, a sandbox that was kept is started again if it has stopped. That is a new boot,
        which knows no earlier ids, and `ticket` changes to name it. If it was made with
        `remember_env=False`, give its variables again as `env`. One that is paused is unpaused.

        Raises SandboxUnreachableError for a sandbox that is there, but does not answer or start. With
        `restart`, SandboxLostError therefore means that its files are gone.
        """

        async def begin() -> Self:
            decoded = Ticket.decode(ticket, env)
            engine = find_engine(decoded.spec.engine, decoded.spec.engine_options)
            instance = engine.instance(decoded.id, decoded.spec)
            try:
                return await (cls._restart_and_connect if restart else cls._connect_if_alive)(
                    decoded, engine, instance, hooks or Hooks()
                )
            except BaseException as error:
                await to_completion(instance.close())
                if isinstance(error, SandboxSilentError):
                    raise unreachable_error(decoded.id, str(error)) from None
                if isinstance(error, SandboxGoneError):
                    raise lost_error(decoded.id, error) from None
                raise

        return Opening(begin, cls.detach)

    @classmethod
    async def _restart_and_connect(
        cls, ticket: Ticket, engine: Engine, instance: Instance, hooks: Hooks
    ) -> Self:
        """Restart the sandbox and connect. It tries twice, since a lease may end between the two steps."""
        ticket = ticket.model_copy(update={"boot_id": ""})
        for _ in range(2):
            is_there = await instance.restart(token_hash(ticket.token))
            try:
                return await cls._connect_if_alive(ticket, engine, instance, hooks)
            except SandboxGoneError as gone:
                if isinstance(gone, SandboxSilentError) or not is_there:
                    raise
                reason = str(gone)
        raise cannot_start_error(ticket.id, reason)

    @classmethod
    async def _connect_if_alive(
        cls, ticket: Ticket, engine: Engine, instance: Instance, hooks: Hooks
    ) -> Self:
        if reason := await instance.ended():
            raise SandboxGoneError(reason)
        return await cls._connect(ticket, engine, instance, hooks)

    @classmethod
    async def _connect(cls, ticket: Ticket, engine: Engine, instance: Instance, hooks: Hooks) -> Self:
        paused = instance.paused if isinstance(instance, Pausable) else None
        proxy = await ProxyManager.connect(
            instance.address, ticket.token, ended=instance.ended, paused=paused
        )
        box = cls(ticket, engine, instance, proxy)
        if not ticket.boot_id and ticket.spec.lease < FIRST_LEASE:
            box.set_lease(ticket.spec.lease)
        if ticket.spec.has_proxy:
            allowlist = Allowlist(ticket.spec.allow_hosts)
            box._egress = EgressServer(proxy, allowlist, on_refused=hooks.host_refused, ask=hooks.ask_host)
            box._egress.start()
        return box

    async def detach(self) -> None:
        """Let go of the sandbox, which starts its lease. Commands from `start` are killed; others run on."""
        await to_completion(self._close("detached; attach again with its ticket"))

    async def stop(self) -> None:
        """End all that runs. A sandbox with `keep` can be restarted from its ticket; any other is removed."""
        if not self.spec.keep:
            return await self.destroy()
        return await to_completion(self._close("stopped; attach with restart=True", self._instance.stop))

    async def destroy(self) -> None:
        """Remove the sandbox and all its files. It is safe to repeat, also after `detach`."""
        await to_completion(self._close("destroyed; open a new one", lambda: self._engine.remove(self.id)))

    async def _close(self, how: str, last: Callable[[], Awaitable[object]] | None = None) -> None:
        async with AsyncExitStack() as steps:
            if last:
                steps.push_async_callback(last)
            if not self._caller.closed:
                self._caller.closed = f"Sandbox {self.id} was {how}."
                steps.push_async_callback(self._instance.close)
                steps.push_async_callback(self._proxy.close)
                if self._egress:
                    steps.push_async_callback(self._egress.close)
                await asyncio.gather(*(process.aclose() for process in self._processes))

    def set_lease(self, seconds: float) -> None:
        """How long the sandbox lives on with no client and no running operation, until it next starts."""
        if not 0 < seconds < math.inf:
            raise UsageError(f"A lease is a number of seconds above zero; got {seconds!r}.")
        self._proxy.set_lease(seconds)

    def adopt_lease(self, seconds: float) -> None:
        """Like `set_lease`, and `spec` and `ticket` say so too."""
        self.set_lease(seconds)
        spec = self.spec.model_copy(update={"lease": seconds})
        self._ticket = self._ticket.model_copy(update={"spec": spec})

    async def snapshot(self, name: str | None = None, *, labels: Mapping[str, str] | None = None) -> str:
        """Save the sandbox's files, less its mounts, as an image. Returns a name that `open` takes.

        The image has the settings of the one that the sandbox started from, and none of its `env`.
        """
        if not (snapshots := snapshots_for(self.spec)):
            raise UsageError("Snapshots need the Docker engine, a root that is not read-only, and no gVisor.")
        if not (image := await snapshots.take(self.id, name, labels or {})):
            raise lost_error(self.id, SandboxGoneError("its container was removed, or runs under gVisor"))
        return image

    # ---- What it is ----

    @property
    def id(self) -> str:
        return self._ticket.id

    @property
    def ticket(self) -> str:
        """A secret: whoever holds it controls the sandbox. It holds the spec, less `env`."""
        return self._ticket.encode()

    @property
    def spec(self) -> SandboxSpec:
        return self._ticket.spec

    @property
    def closed(self) -> bool:
        """Whether this handle was detached, stopped or destroyed."""
        return bool(self._caller.closed)

    @property
    def route(self) -> Route:
        return self._instance.route

    @property
    def operations(self) -> ProxyManager:
        return self._proxy

    @property
    def environment(self) -> wire.Environment:
        """The shell, folder, user and architecture that a command finds."""
        return self._proxy.environment

    def __repr__(self) -> str:
        return f"<Sandbox {self.id} on {self.spec.engine}>"

    # ---- Commands ----

    async def run(
        self,
        command: Command,
        *,
        stdin: bytes | str | None = None,
        id: str | None = None,
        **options: Unpack[CommandOptions],
    ) -> Completed:
        """Run a command to its end. Cancelling the calling task kills it.

        With an `id` it runs once, however often this is called, and each call gets its result.
        """
        operation = command_operation(command, **options)
        source = set_input(operation, stdin, named=id is not None) if stdin else None
        call = self._caller.submit(operation, id)
        await call.finish(source)
        return Completed.of(self._caller.command_result(call), call.state.stdout, call.state.stderr)

    def start(
        self,
        command: Command,
        *,
        stdin: bytes | str | None = None,
        open_stdin: bool = False,
        **options: Unpack[CommandOptions],
    ) -> Opening[Process]:
        """Start a command, and stream its output. As a context manager, it kills the command at the end."""

        async def begin() -> Process:
            operation = command_operation(command, **options)
            source = set_input(operation, stdin) if stdin else None
            return Process(self._caller, operation, source, open_stdin, self._processes)

        return Opening(begin, Process.aclose)

    async def perform(
        self,
        operation: wire.Operation,
        *,
        source: AsyncIterable[bytes] | None = None,
        sink: Sink | None = None,
    ) -> wire.Result:
        """Name, submit and acknowledge an operation of any kind, with `source` and `sink` as its streams.

        A failure that speaks of a file or its content is returned. Any other is raised.
        """
        operation.streamed_input = source is not None
        operation.streamed_output = sink is not None
        call = self._caller.submit(operation)
        result = await call.finish(source, {wire.STREAM_STDOUT: sink} if sink else None)
        if result.HasField("failure") and result.failure.kind not in _FILE_FAILURES:
            raise self._caller.error(call)
        return result

    # ---- Files: each takes the sandbox as its first argument ----

    read_file = transfer.read_file
    write_file = transfer.write_file
    view_image = transfer.view_image
    upload = transfer.upload
    download = transfer.download


def on_unreachable(box: Sandbox, callback: Callable[[SandboxUnreachableError], None]) -> Callable[[], None]:
    """Call `callback` each second while a sandbox has been paused or silent for too long.

    It is for users of `box.operations`, whose operations stay pending. The handle's own calls raise.
    Returns a function that stops the calls.
    """

    def listen(silence: Silence) -> None:
        if silence.is_too_long:
            callback(unreachable_error(box.id, silence.describe()))

    box.operations.silence_listeners.add(listen)
    return lambda: box.operations.silence_listeners.discard(listen)


async def _discard(closing: Awaitable[None], engine: Engine, sandbox_id: str) -> None:
    """Clean up after a failed start, without hiding why it failed."""
    await closing
    try:
        await engine.remove(sandbox_id)
    except HarnessError as error:
        logger.debug("Could not remove sandbox %s: %s", sandbox_id, error)
