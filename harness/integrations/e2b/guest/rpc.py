"""Serves plain async functions over the Connect protocol, with JSON messages, as both SDKs use it."""

import json
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import aclosing, contextmanager
from contextvars import ContextVar
from typing import Any

from connectrpc.code import Code
from connectrpc.errors import ConnectError
from connectrpc.method import IdempotencyLevel, MethodInfo
from connectrpc.server import ConnectASGIApplication, Endpoint

from harness.errors import HarnessError
from harness.integrations.e2b.errors import ApiError, as_api_error
from harness.integrations.e2b.guest.call import GuestCall
from harness.integrations.e2b.guest.messages import GuestMessage
from harness.integrations.e2b.settings import MAX_MESSAGE_BYTES

Json = dict[str, Any]
Stream = AsyncGenerator[Json, None]

KEEPALIVE_SECONDS = 10.0
"""How long a stream stays silent. This is also how soon one whose client has left is closed."""
CURRENT_CALL = ContextVar[GuestCall]("CURRENT_CALL")

_CODES = {
    400: Code.INVALID_ARGUMENT,
    401: Code.UNAUTHENTICATED,
    403: Code.PERMISSION_DENIED,
    404: Code.NOT_FOUND,
    409: Code.ALREADY_EXISTS,
    413: Code.RESOURCE_EXHAUSTED,
    429: Code.RESOURCE_EXHAUSTED,
    501: Code.UNIMPLEMENTED,
    502: Code.UNAVAILABLE,
    504: Code.DEADLINE_EXCEEDED,
}


def unary(
    kind: type[GuestMessage], handler: Callable[[GuestCall, Any], Awaitable[Json]]
) -> Endpoint[Any, Json]:
    """A method that takes one message, and answers with one."""

    async def function(request: object, _: object) -> Json:
        with _connect_errors():
            return await handler(CURRENT_CALL.get(), request)

    return Endpoint.unary(_method(kind), function)


def client_stream(
    kind: type[GuestMessage], handler: Callable[[GuestCall, AsyncIterator[Any]], Awaitable[Json]]
) -> Endpoint[Any, Json]:
    """A method that takes a stream, and answers with one message."""

    async def function(requests: AsyncIterator[object], _: object) -> Json:
        with _connect_errors():
            return await handler(CURRENT_CALL.get(), requests)

    return Endpoint.client_stream(_method(kind), function)


def server_stream(
    kind: type[GuestMessage], handler: Callable[[GuestCall, Any], Stream]
) -> Endpoint[Any, Json]:
    """A method that answers with a stream. The handler goes on once its last message has left the process."""

    async def function(request: object, _: object) -> Stream:
        with _connect_errors():
            async with aclosing(handler(CURRENT_CALL.get(), request)) as replies:
                async for reply in replies:
                    yield reply

    return Endpoint.server_stream(_method(kind), function)


class RpcApplication(ConnectASGIApplication[None]):
    """An ASGI application for endpoints by path. Its caller sets `CURRENT_CALL`."""

    def __init__(self, endpoints: Mapping[str, Endpoint[Any, Json]]) -> None:
        table: Any = endpoints
        super().__init__(
            service=None,
            endpoints=lambda _: table,
            read_max_bytes=MAX_MESSAGE_BYTES,
            compressions=(),
            codecs=[_JsonCodec()],
        )

    @property
    def path(self) -> str:
        return "/"


class _JsonCodec:
    def name(self) -> str:
        return "json"

    def encode(self, message: Json) -> bytes:
        # A name in a sandbox may be any bytes, but a protobuf string is UTF-8.
        return json.dumps(message, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")

    def decode(self, data: bytes | bytearray, message_class: type[GuestMessage]) -> GuestMessage:
        with _connect_errors():
            return message_class.model_validate_json(data or b"{}")


def _method(kind: type[GuestMessage]) -> MethodInfo[Any, Json]:
    return MethodInfo(
        name="", service_name="", input=kind, output=dict, idempotency_level=IdempotencyLevel.UNKNOWN
    )


@contextmanager
def _connect_errors() -> Iterator[None]:
    try:
        yield
    except ConnectError:
        raise
    except Exception as error:
        if isinstance(error, HarnessError) and CURRENT_CALL.get().box.closed:
            error = ApiError(502, "The sandbox was killed or reached its end of life, or was paused")
        told = as_api_error(error)
        raise ConnectError(_CODES.get(told.status, Code.INTERNAL), str(told)) from None
