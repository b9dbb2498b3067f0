"""Posts an encoded request through an SDK's client, and decodes the server-sent events of the response.

The SDKs' typed methods copy the whole history on each request, and build a pydantic model for each event.
`post` is their documented way to avoid both. Their stream readers drop things that gateways send (`[DONE]`,
events with no name, usage beside an error), so events are decoded by their underlying HTTP library.
"""

import json
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from importlib import import_module
from typing import Any

from harness.concurrency import to_completion
from harness.llm import quirks
from harness.llm.clients import sdk_client
from harness.llm.endpoint import ModelEndpoint
from harness.llm.failures import AttemptError
from harness.llm.network import http_client, network_failure
from harness.llm.wires.wire import DONE

_LARGEST_EVENT = 64 * 2**20


class Connection:
    """The SDK client of one endpoint, with its pool of HTTP connections."""

    def __init__(self, endpoint: ModelEndpoint) -> None:
        """Importing the SDK takes a second or so: call this in a thread. Raises `ModelAccessError`."""
        self._endpoint = endpoint
        # Both SDKs come from one generator, and agree on all that is used here.
        self._sdk = import_module(endpoint.vendor.sdk)
        self._http = import_module("httpx2")
        self._client = sdk_client(self._sdk, endpoint, http_client(self._sdk, endpoint))

    async def stream(self, path: str, body: bytes, on_event: Callable[[Any], None]) -> None:
        """Post `body`, and pass each event to `on_event`. Raises `AttemptError`. Cancelling disconnects."""
        stream = await self._post(path, body)
        try:
            async with aclosing(self._events(stream)) as events:
                async for event in events:
                    on_event(event)
        finally:
            await to_completion(stream.close())

    async def aclose(self) -> None:
        """Close the client's connections."""
        await self._client.close()

    async def _post(self, path: str, body: bytes) -> Any:
        sent = {"body": json.loads(body)} if self._endpoint.vendor.rewrites_body else {"content": body}
        try:
            return await self._client.post(
                path, cast_to=object, stream=True, stream_cls=self._sdk.AsyncStream[object], **sent
            )
        except self._sdk.APIStatusError as error:
            raise AttemptError.from_body(error.body, error.status_code, error.response.headers) from None
        except Exception as error:
            # Credential libraries and SOCKS proxies raise errors of their own through the SDK.
            raise network_failure(error, self._endpoint) from None

    async def _events(self, stream: Any) -> AsyncGenerator[Any]:
        response = stream.response
        media_type = response.headers.get("content-type", "")
        try:
            if "amazon.eventstream" in media_type:
                async for event in stream:
                    yield event
                return
            if "html" in media_type:
                advice = "Check the wire and the base URL."
                raise AttemptError("it answered with a web page", cure="fix access", advice=advice)
            response.headers["content-type"] = "text/event-stream"  # Some servers leave it out, or say JSON.
            response.encoding = "utf-8-sig"  # A byte order mark would hide the first event.
            if "json" in media_type and not (await response.aread()).lstrip().startswith(
                (b"data", b"event", b":")
            ):
                raise _not_a_stream(response.json())
            async for event in self._http.EventSource(response, max_event_size=_LARGEST_EVENT):
                if event.data.strip():
                    yield _parse(event.event, event.data)
        except AttemptError:
            raise
        except self._sdk.APIStatusError as error:
            raise AttemptError.from_body(error.body) from None
        except (ValueError, RecursionError) as error:
            raise AttemptError(f"its stream cannot be read ({error})", cure="redo") from None
        except Exception as error:
            raise AttemptError(f"its stream broke off ({error.__cause__ or error!r})", cure="wait") from None


def _parse(name: str, data: str) -> Any:
    if name == "error":
        return {"error": data}
    if name in quirks.KEEP_ALIVE_EVENTS or data.strip() == "null":
        return {"type": "ping"}  # Its data need not be JSON.
    if data.strip() == "[DONE]":
        return DONE
    event = json.loads(data)
    # The type is the event's name, which some servers do not repeat in the data.
    return {"type": name, **event} if name != "message" and isinstance(event, dict) else event


def _not_a_stream(body: object) -> AttemptError:
    # Gateways that commit to status 200 early can only report an error in the body.
    if isinstance(body, dict) and body.get("error"):
        return AttemptError.from_body(body)
    return AttemptError("it did not answer with a stream", cure="redo")
