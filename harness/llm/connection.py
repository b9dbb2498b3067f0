"""The official SDKs, as a way to send a ready body and read the events that come back.

Their typed methods walk and copy the whole history on each request, and build a model for each event.
`post` is their documented way round both, and keeps their headers, timeouts, proxies and stream decoding.
"""

from collections.abc import Callable
from importlib import import_module
from json import JSONDecodeError
from typing import Any

import anyio

from harness.llm.endpoint import Endpoint
from harness.llm.failures import AttemptError


class Connection:
    def __init__(self, endpoint: Endpoint) -> None:
        """This imports the SDK, which takes a second or so: call it in a thread."""
        # Both SDKs come from one generator, and agree on all that is used here.
        self._sdk = sdk = import_module(endpoint.vendor.sdk)
        self._http = import_module("httpx2")
        client = sdk.AsyncAnthropic if endpoint.vendor.sdk == "anthropic" else sdk.AsyncOpenAI
        # A proxy named in the environment cannot reach this machine's loopback.
        direct = endpoint.loopback and endpoint.url.startswith("http:")
        self._client = client(
            api_key=endpoint.key or "none",
            base_url=endpoint.url,
            default_query=endpoint.query,
            max_retries=0,
            http_client=sdk.DefaultAsyncHttpxClient(trust_env=False) if direct else None,
        )

    async def stream(self, path: str, body: bytes, on_event: Callable[[Any], None]) -> None:
        """Raises `AttemptError`. Cancelling closes the connection."""
        sdk = self._sdk
        try:
            events = await self._client.post(
                path, cast_to=object, content=body, stream=True, stream_cls=sdk.AsyncStream[object]
            )
            try:
                if "html" in events.response.headers.get("content-type", ""):
                    raise AttemptError("it answered with a web page", code="model_not_found")
                async for event in events:
                    on_event(event)
            finally:
                with anyio.CancelScope(shield=True):
                    await events.close()
        except sdk.APIStatusError as error:
            response = error.response
            status = None if response.is_success else response.status_code
            raise AttemptError.of(error.body, status, response.headers) from None
        except (sdk.APIConnectionError, self._http.RequestError) as error:
            cause = error.__cause__ if isinstance(error, sdk.APIError) else error
            unreachable = isinstance(cause, (self._http.ConnectError, self._http.ConnectTimeout))
            raise AttemptError(str(cause or "") or str(error), unreachable=unreachable) from None
        except sdk.APIError as error:
            raise AttemptError.of(error.body) from None
        except (JSONDecodeError, UnicodeDecodeError) as error:
            raise AttemptError(f"its stream cannot be read ({error})") from None

    async def aclose(self) -> None:
        await self._client.close()
