"""The agent's side of one control stream: orders in, updates out. No I/O happens here.

Whoever carries the stream takes a response whenever it can send one. While an operation's last news
still waits, the manager is told to hold its progress back, in the operation's own bounded buffers.
So a host that is slow, or gone, costs no more memory than the output that it asked to keep.
"""

from collections import deque
from collections.abc import Callable

from sandbox_agent.local import LocalManager
from sandbox_agent.manager import PROTOCOL_VERSION, Detach, Listener
from sandbox_agent.wire import sandbox_pb2 as wire

_RESPONSE_BYTES = 1 << 20
"""Updates share a response up to this size. A larger one goes alone."""

_Key = tuple[str, int]
"""A Submit's id and tag."""


class VersionError(Exception):
    """The two ends share no protocol version."""


class OrderError(Exception):
    """The host broke a rule of the protocol."""


class ControlStream:
    """`wake` is called when `take` has something."""

    def __init__(
        self,
        manager: LocalManager,
        environment: wire.Environment,
        set_lease: Callable[[float], None],
        wake: Callable[[], None],
    ) -> None:
        self._manager = manager
        self._environment = environment
        self._set_lease = set_lease
        self._wake = wake
        self._attached: dict[Listener, Detach] = {}
        self._unsent: dict[_Key, deque[wire.Update]] = {}

    def greet(self, request: wire.OperateRequest) -> wire.OperateResponse:
        """Answer the first request, and carry out any orders in it."""
        if not request.HasField("hello"):
            raise OrderError("The first request must hold a Hello.")
        if PROTOCOL_VERSION not in request.hello.protocol_versions:
            raise VersionError(f"The agent speaks only protocol version {PROTOCOL_VERSION}.")
        self.receive(request)
        welcome = wire.Welcome(
            protocol_version=PROTOCOL_VERSION,
            boot_id=self._manager.boot_id,
            kinds=self._manager.kinds,
            environment=self._environment,
        )
        return wire.OperateResponse(welcome=welcome)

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
        """The next response, if there is news. Operations take turns, so that a noisy one holds up none."""
        if not self._unsent:
            return None
        response = wire.OperateResponse()
        size = 0
        while self._unsent:
            key, updates = next(iter(self._unsent.items()))
            size += updates[0].ByteSize() + 16
            if size > _RESPONSE_BYTES and response.updates:
                self._wake()
                break
            response.updates.append(updates.popleft())
            response.updates[-1].tag = key[1]
            del self._unsent[key]
            if updates:
                self._unsent[key] = updates
        return response

    def close(self) -> None:
        """Stop listening. The operations go on."""
        for detach in self._attached.values():
            detach()
        self._attached.clear()
        self._unsent.clear()

    def _submit(self, submit: wire.Submit) -> None:
        key = (submit.operation.id, submit.tag)
        has_ended = False

        def listen(update: wire.Update) -> None:
            nonlocal has_ended
            self._unsent.setdefault(key, deque()).append(update)
            if has_ended := update.HasField("result"):
                self._attached.pop(listen, None)
            self._wake()

        # A part of the request would keep all of the request in memory for as long as the result.
        operation = wire.Operation()
        operation.CopyFrom(submit.operation)
        detach = self._manager.submit(operation, listen, submit.offsets, lambda: key in self._unsent)
        if not has_ended:
            self._attached[listen] = detach
