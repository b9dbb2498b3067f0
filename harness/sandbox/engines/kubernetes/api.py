"""An HTTP client for one namespace of a Kubernetes API server. Objects stay as plain JSON."""

import asyncio
import json
import random
import re
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from http import HTTPStatus
from typing import Any, TypeVar

import aiohttp

from harness.sandbox.engines.kubernetes.credentials import CredentialSource
from harness.sandbox.engines.kubernetes.options import KubernetesOptions
from harness.sandbox.engines.kubernetes.shared_resources import SharedResources
from harness.sandbox.engines.kubernetes.stream import PROTOCOLS, ExecStream
from harness.sandbox.errors import EngineError, EngineUnavailableError

Object = dict[str, Any]
T = TypeVar("T")

_TRIES = 6
_TRANSIENT = (429, 500, 502, 503, 504)
_LIMIT_RANGE = re.compile("(usage|ratio) per (Container|Pod) is")
_FOR_GROUPS = re.compile('resource "(jobs|persistentvolumeclaims)"|create resource "networkpolicies"')
_API_GROUPS = {"networkpolicies": "apis/networking.k8s.io/v1", "jobs": "apis/batch/v1"}
_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=10, sock_read=60)
_sessions: SharedResources[aiohttp.ClientSession] = SharedResources(aiohttp.ClientSession.close)


class RefusedError(EngineError):
    """The API server answered with an error."""

    def __init__(self, status: int, words: str, pause: str = "") -> None:
        advice = ""
        if status == HTTPStatus.UNAUTHORIZED:
            advice = " Log in to the cluster again."
        elif status == HTTPStatus.FORBIDDEN and " cannot " in words:
            file = "farhand-groups.yaml" if _FOR_GROUPS.search(words) else "farhand.yaml"
            advice = f" Apply deploy/{file}, and bind its role to this user."
        elif status == HTTPStatus.FORBIDDEN and _LIMIT_RANGE.search(words):
            advice = (
                " The namespace has a LimitRange. Meet it with the engine options cpu_request and"
                " memory_request, and with the sandbox's limits on processors and memory."
            )
        super().__init__(f"Kubernetes refused: {words.rstrip('.')}.{advice}")
        self.status = status
        self.reason = words
        self.pause = min(int(pause), 30) if pause.isdecimal() else 0


def _new_session() -> aiohttp.ClientSession:
    # Each tunnel holds a connection, so there is no limit on them. An event in a watch is one long line.
    connector = aiohttp.TCPConnector(limit=0)
    return aiohttp.ClientSession(connector=connector, timeout=_TIMEOUT, read_bufsize=1 << 21)


class KubernetesApi:
    """Gets, lists, creates, deletes, watches and execs. Failures raise EngineError, after retries."""

    def __init__(self, options: KubernetesOptions) -> None:
        self._source = CredentialSource(options.kubeconfig, options.context)
        self._namespace = options.namespace

    async def server_and_namespace(self) -> tuple[str, str]:
        """The API server's address, and the namespace."""
        credentials = await self._source.get()
        return credentials.server, self._namespace or credentials.namespace

    async def get(self, path: str) -> Object | None:
        """Return the object at a path such as "pods/NAME", or None if there is none."""
        return await self._unless_missing("GET", path)

    async def items(self, kind: str, **selectors: str) -> list[Object]:
        """List all objects of a kind that match the selectors."""
        page = await self._call("GET", kind, params={**selectors, "limit": "500"})
        found: list[Object] = page["items"]
        while rest := page["metadata"].get("continue"):
            page = await self._call("GET", kind, params={**selectors, "limit": "500", "continue": rest})
            found += page["items"]
        return found

    async def create(self, kind: str, manifest: Object, **query: str) -> None:
        """Create an object. One that already has its name counts as success, so a retry is safe."""
        try:
            # Strictly, so that a misspelt field of an overlay is not dropped in silence.
            await self._call("POST", kind, json=manifest, params={"fieldValidation": "Strict", **query})
        except RefusedError as error:
            if "already exists" not in error.reason:
                raise

    async def ensure(self, kind: str, manifest: Object) -> Object:
        """Do as `create`, and return the object as the cluster has stored it."""
        await self.create(kind, manifest)
        return await self._call("GET", f"{kind}/{manifest['metadata']['name']}")

    async def delete(self, path: str, **options: object) -> None:
        """Delete the object at a path, if there is one."""
        await self._unless_missing("DELETE", path, json=options)

    async def watch_pod(self, name: str, seconds: int) -> AsyncGenerator[Object]:
        """The pod as it is, then after each change, for at most so long. A broken watch just ends."""
        query = {"watch": "1", "fieldSelector": f"metadata.name={name}", "timeoutSeconds": str(seconds)}
        async with self._request("GET", "pods", params=query) as response:
            try:
                async for line in response.content:
                    if line.endswith(b"\n") and (event := json.loads(line))["type"] != "ERROR":
                        yield event["object"]
            except (aiohttp.ClientError, TimeoutError):
                return

    async def exec(self, pod: str, container: str, argv: Sequence[str], *, stdin: bool = True) -> ExecStream:
        """Run a program in a pod's container, and return a stream to it."""
        query = [("container", container), ("stdin", str(stdin)), ("stdout", "true")]
        query += [("command", word) for word in argv]
        closing = aiohttp.ClientWSTimeout(ws_close=1)
        async with AsyncExitStack() as stack:
            session = await stack.enter_async_context(_sessions.use(None, _new_session))

            async def connect(url: str, **access: Any) -> Any:
                try:
                    return await session.ws_connect(
                        url, params=query, protocols=PROTOCOLS, timeout=closing, **access
                    )
                except aiohttp.WSServerHandshakeError as error:
                    # aiohttp drops the answer's body. A plain request is refused for the same reason.
                    async with session.get(url, params=query, **access) as plain:
                        if plain.status == error.status:
                            raise await _refusal(plain) from None
                    raise RefusedError(error.status, f"an exec in {pod} got {error.status}") from None

            # A container that has ended gives a 500, which the caller should hear of at once.
            socket = await self._with_retries(
                f"pods/{pod}/exec", connect, transient=[HTTPStatus.TOO_MANY_REQUESTS]
            )
            stack.push_async_callback(socket.close)
            return ExecStream(socket, stack.pop_all().aclose)

    async def _unless_missing(self, method: str, path: str, **arguments: Any) -> Object | None:
        try:
            return await self._call(method, path, **arguments)
        except RefusedError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            return None

    async def _call(self, method: str, path: str, **arguments: Any) -> Object:
        async with self._request(method, path, **arguments) as response:
            with _connection_errors(str(response.url.origin())):
                answer: Object = await response.json()
                return answer

    @asynccontextmanager
    async def _request(
        self, method: str, path: str, **arguments: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        async with _sessions.use(None, _new_session) as session:

            async def send(url: str, **access: Any) -> aiohttp.ClientResponse:
                response = await session.request(method, url, **arguments, **access)
                if not response.ok:
                    raise await _refusal(response)
                return response

            async with await self._with_retries(path, send) as response:
                yield response

    async def _with_retries(
        self, path: str, attempt: Callable[..., Awaitable[T]], transient: Sequence[int] = _TRANSIENT
    ) -> T:
        """Try again after a busy server, a dropped connection or an expired token."""
        credentials = await self._source.get()
        group = _API_GROUPS.get(path.partition("/")[0], "api/v1")
        server, namespace = await self.server_and_namespace()
        tries = 0
        while True:
            tries += 1
            pause = random.uniform(0.05, 0.1) * 2**tries
            with _connection_errors(server):
                try:
                    return await attempt(
                        f"{server}/{group}/namespaces/{namespace}/{path}",
                        headers=credentials.headers,
                        ssl=credentials.tls,
                        server_hostname=credentials.tls_name,
                        proxy=credentials.proxy,
                    )
                except RefusedError as error:
                    if error.status == HTTPStatus.UNAUTHORIZED and tries == 1:
                        credentials = await self._source.get(refused=credentials)
                    elif error.status not in transient or tries == _TRIES:
                        raise
                    pause += error.pause
                except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError) as error:
                    if isinstance(error, aiohttp.ClientConnectorError) or tries == _TRIES:
                        raise
            await asyncio.sleep(pause)


async def _refusal(response: aiohttp.ClientResponse) -> RefusedError:
    words = await response.text(errors="replace")
    if response.content_type == "application/json":
        words = json.loads(words).get("message", words)
    return RefusedError(
        response.status, " ".join(words.split())[:2000], response.headers.get("Retry-After", "")
    )


@contextmanager
def _connection_errors(server: str) -> Iterator[None]:
    try:
        yield
    except (aiohttp.ClientError, TimeoutError) as error:
        raise EngineUnavailableError(
            f"Cannot reach Kubernetes at {server}: {str(error) or 'it did not answer'}. "
            "Check that `kubectl get pods` works, and that its context is the one you mean."
        ) from error
