"""The agent's side of one control stream: orders in, updates out. No I/O happens here.

Updates are not queued, since the host may be slow or gone. Each Submit has a backlog, into which its
updates are folded, and which keeps no more output than the operation asked to keep. Whoever carries
the stream takes a response from the backlogs whenever it can send one.
"""

from collections.abc import Callable

from sandbox_agent.manager import MAX_PAYLOAD_BYTES, PROTOCOL_VERSION, Detach, OperationManager
from sandbox_agent.output import OutputBuffer
from sandbox_agent.wire import sandbox_pb2 as wire

_RESPONSE_BYTES = 256 << 10
"""A response takes no more output than this, so that a noisy command does not hold up the others."""


class VersionError(Exception):
    """The two ends share no protocol version."""


class OrderError(Exception):
    """The host broke a rule of the protocol."""


class _Backlog:
    """What one Submit has yet to be told."""

    __slots__ = ("_head", "_output", "_tail", "detach", "key", "result", "started")

    def __init__(self, submit: wire.Submit) -> None:
        operation = submit.operation
        self.key = (operation.id, submit.tag)
        self.detach: Detach | None = None
        self.started: wire.Started | None = None
        self.result: wire.Result | None = None
        self._head = operation.command.head_bytes
        self._tail = operation.command.tail_bytes
        self._output: dict[wire.Stream.ValueType, _Unsent] = {}

    @property
    def has_output(self) -> bool:
        return bool(self._output)

    def add(self, update: wire.Update) -> None:
        if update.HasField("started"):
            self.started = update.started
        for output in update.output:
            if output.stream not in self._output:
                self._output[output.stream] = _Unsent(output.offset, self._head, self._tail)
            self._output[output.stream].place(output)
        if update.HasField("result"):
            self.result = update.result

    def move_output(self, update: wire.Update, room: int) -> int:
        """Move output into an update, and return how much room is left."""
        for stream, unsent in list(self._output.items()):
            for offset, data in unsent.take(room):
                update.output.add(stream=stream, offset=offset, data=data)
                room -= len(data)
            if room:
                del self._output[stream]
        return room


class _Unsent:
    """The output of one stream from some offset on, less what falls between its head and its tail."""

    __slots__ = ("_base", "_buffer", "_taken")

    def __init__(self, base: int, head: int, tail: int) -> None:
        self._base = base
        self._buffer = OutputBuffer(max(0, head - base), tail)
        self._taken = 0

    def place(self, output: wire.Output) -> None:
        self._buffer.place(output.offset - self._base, output.data)

    def take(self, limit: int) -> list[tuple[int, bytes]]:
        pieces = []
        for offset, data in self._buffer.pieces(self._taken, limit):
            pieces.append((self._base + offset, data))
            self._taken = offset + len(data)
        return pieces


class ControlStream:
    """`wake` is called when `take` may have something new."""

    def __init__(
        self,
        manager: OperationManager,
        welcome: wire.Welcome,
        set_lease: Callable[[float], None],
        wake: Callable[[], None],
    ) -> None:
        self._manager = manager
        self._welcome = welcome
        self._set_lease = set_lease
        self._wake = wake
        self._backlogs: dict[tuple[str, int], _Backlog] = {}
        self._ready: dict[tuple[str, int], _Backlog] = {}

    def greet(self, request: wire.OperateRequest) -> wire.OperateResponse:
        """Answer the first request, and carry out any orders in it."""
        if not request.HasField("hello"):
            raise OrderError("The first request must hold a Hello.")
        if PROTOCOL_VERSION not in request.hello.protocol_versions:
            raise VersionError(f"The agent speaks only protocol version {PROTOCOL_VERSION}.")
        self.receive(request)
        return wire.OperateResponse(welcome=self._welcome)

    def receive(self, request: wire.OperateRequest) -> None:
        for order in request.orders:
            match order.WhichOneof("kind"):
                case "submit":
                    self._submit(order.submit)
                case "acknowledge":
                    self._manager.acknowledge(order.acknowledge.id)
                case "cancel":
                    self._manager.cancel(order.cancel.id)
                case "set_lease" if order.set_lease.seconds >= 0:
                    self._set_lease(order.set_lease.seconds)
                case _:
                    raise OrderError("An order is of no known kind, or sets a lease below zero.")

    def take(self) -> wire.OperateResponse | None:
        """The next response, if there is news. Operations with more to say than fits take turns."""
        if not self._ready:
            return None
        response = wire.OperateResponse()
        room = _RESPONSE_BYTES
        while self._ready and room > 0:
            backlog = self._ready.pop(next(iter(self._ready)))
            operation_id, tag = backlog.key
            update = response.updates.add(id=operation_id, tag=tag, started=backlog.started)
            backlog.started = None
            room = backlog.move_output(update, room)
            result = None if backlog.has_output else backlog.result
            size = result.ByteSize() if result else 0
            # A large result waits for a response of its own, where it is sure to fit.
            fits = _RESPONSE_BYTES - room + size <= MAX_PAYLOAD_BYTES or room == _RESPONSE_BYTES
            if result and fits:
                update.result.CopyFrom(result)
                del self._backlogs[backlog.key]
            elif result or backlog.has_output:
                self._ready[backlog.key] = backlog
                break
            room -= size + len(operation_id) + 64
        return response

    def close(self) -> None:
        """Stop listening. The operations go on."""
        for key in list(self._backlogs):
            self._forget(key)

    def _submit(self, submit: wire.Submit) -> None:
        backlog = _Backlog(submit)
        self._forget(backlog.key)
        self._backlogs[backlog.key] = backlog

        def listen(update: wire.Update) -> None:
            backlog.add(update)
            self._ready[backlog.key] = backlog
            if backlog.result:
                backlog.detach = None
            self._wake()

        detach = self._manager.submit(submit.operation, listen, submit.offsets)
        if not backlog.result:
            backlog.detach = detach

    def _forget(self, key: tuple[str, int]) -> None:
        if backlog := self._backlogs.pop(key, None):
            self._ready.pop(key, None)
            if backlog.detach:
                backlog.detach()
