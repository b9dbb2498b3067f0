"""`Gate`, which every request passes: it finds what the request is for, admits it, and reports errors."""

import asyncio
import json
import re
import time
from collections.abc import Mapping
from typing import NamedTuple

import h11
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from harness.errors import HarnessError
from harness.integrations.e2b import access, connections, ports, settings
from harness.integrations.e2b.bodies import RequestBody, limited
from harness.integrations.e2b.control.templates import UPLOADS, TemplateRoutes
from harness.integrations.e2b.errors import ApiError, as_api_error, not_running
from harness.integrations.e2b.fleet import Fleet
from harness.integrations.e2b.guest.application import GuestApplication
from harness.integrations.e2b.hosted import HostedSandbox
from harness.integrations.e2b.metrics import ServerMetrics
from harness.integrations.e2b.store import ServerStore

GUEST_PORT = 49983
"""The port at which the SDKs expect a sandbox's own API."""
_SANDBOX_HOST = re.compile(r"([0-9]{1,5})-([0-9a-z]+)\.")


class Target(NamedTuple):
    """The sandbox and the port that a request is for."""

    sandbox_id: str
    port: int


def find_target(headers: Mapping[str, str], domain: str) -> Target | None:
    """Read a target from the host name PORT-ID.DOMAIN, or else from two headers. None: the control API."""
    host = headers.get("host", "").lower().partition(":")[0]
    if (match := _SANDBOX_HOST.match(host)) and host[match.end() :] == domain.partition(":")[0]:
        return Target(match[2], int(match[1]))
    if sandbox_id := headers.get("e2b-sandbox-id"):
        if not re.fullmatch("[0-9]{1,5}", port := headers.get("e2b-sandbox-port", str(GUEST_PORT))):
            raise ApiError(400, "E2b-Sandbox-Port is not a port")
        return Target(sandbox_id, int(port))
    return None


class Gate:
    """The server's ASGI application.

    Attributes:
        problem: Why the health check fails, or None.
    """

    def __init__(
        self,
        store: ServerStore,
        fleet: Fleet,
        domain: str,
        control: ASGIApp,
        templates: TemplateRoutes,
        guest: GuestApplication,
        metrics: ServerMetrics,
    ) -> None:
        self._store = store
        self._fleet = fleet
        self._domain = domain
        self._control = control
        self._templates = templates
        self._guest = guest
        self._metrics = metrics
        self._control_rate = access.Throttle(settings.CONTROL_RATE)
        self._guest_rate = access.Throttle(settings.GUEST_RATE)
        self._port_rate = access.Throttle(settings.PORT_RATE)
        self._refused_rate = access.Throttle(settings.REFUSED_RATE)
        self.problem: str | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        receive = body = RequestBody(receive)
        request, began, has_replied, api = Request(scope, receive), time.monotonic(), False, "control"

        async def reply(message: Message) -> None:
            nonlocal has_replied
            await send(message)
            if message["type"] == "http.response.start":
                has_replied = True
                self._metrics.count(api, message["status"], time.monotonic() - began)
            elif message.get("more_body"):
                await connections.flush(scope)

        with self._metrics.open.track_inprogress():
            try:
                target = find_target(request.headers, self._domain)
                if target and target.port != GUEST_PORT:
                    api = "port"
                    await self._serve_port(target, request, reply)
                elif target or scope["path"] == "/files":
                    api = "guest"
                    await self._serve_guest(target, request, reply)
                else:
                    await self._serve_control(request, reply)
            except Exception as error:
                told = as_api_error(error)
                if has_replied:
                    await connections.abort(scope)
                else:
                    await body.discard()
                    await self._refusal(request, told)(scope, receive, reply)

    async def serve_upgrade(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Take over a connection that asks for a WebSocket. Only a sandbox's ports have those."""
        try:
            http = h11.Connection(h11.SERVER)
            http.receive_data(await reader.readuntil(b"\r\n\r\n"))
            head = http.next_event()
            assert isinstance(head, h11.Request)
            headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in head.headers}
            target = find_target(headers, self._domain)
            if not target or target.port == GUEST_PORT:
                raise ApiError(400, "Only a sandbox's ports take WebSockets")
            if not head.target.startswith(b"/"):  # The sandbox's own proxy would follow a whole URL.
                raise ApiError(400, "A request to a port names a path, and no host")
            hosted = self._hosted(target.sandbox_id)
            access.check_traffic_token(hosted.record, headers)
            with self._port_rate.admit(hosted.owner):
                await ports.forward_upgrade(await _awake(hosted), target.port, head, reader, writer)
        except ApiError as error:
            body = json.dumps({"code": error.status, "message": str(error)})
            writer.write(f"HTTP/1.1 {error.status} \r\nconnection: close\r\n\r\n{body}".encode())
        except (HarnessError, OSError, EOFError, asyncio.LimitOverrunError, h11.ProtocolError):
            pass  # Either side may break off at any time, and the closed connection says so.
        finally:
            writer.close()

    async def _serve_control(self, request: Request, send: Send) -> None:
        scope, receive = request.scope, request.receive
        if scope["path"] == "/health":
            await JSONResponse({"status": self.problem or "ok"}, 503 if self.problem else 200)(
                scope, receive, send
            )
        elif request.method == "PUT" and scope["path"].startswith(UPLOADS):
            request = Request(scope, limited(receive, settings.MAX_UPLOAD_BYTES))
            await (await self._templates.upload(request, self._store.valid_keys()))(scope, receive, send)
        else:
            bearer = request.headers.get("authorization", "").removeprefix("Bearer ")
            if not (key := self._store.key_for(request.headers.get("x-api-key") or bearer)):
                raise ApiError(401, "The API key is missing, wrong or revoked")
            with self._control_rate.admit(key.id):
                await self._control({**scope, "auth": key}, limited(receive, settings.MAX_JSON_BYTES), send)

    async def _serve_guest(self, target: Target | None, request: Request, send: Send) -> None:
        if request.scope["path"] == "/files" and "signature" in request.query_params:
            hosted = self._signer(target, request)
        elif target:
            hosted = self._hosted(target.sandbox_id)
            access.check_access_token(hosted.record, request.headers)
        else:
            raise ApiError(401, "The request names no sandbox, and has no signature")
        with self._guest_rate.admit(hosted.owner):
            is_probe = request.scope["path"] == "/health"
            await self._guest.serve(hosted if is_probe else await _awake(hosted), request, send)

    async def _serve_port(self, target: Target, request: Request, send: Send) -> None:
        hosted = self._hosted(target.sandbox_id)
        access.check_traffic_token(hosted.record, request.headers)
        with self._port_rate.admit(hosted.owner):
            request = Request(request.scope, limited(request.receive, settings.MAX_UPLOAD_BYTES))
            await ports.forward_request(await _awake(hosted), target.port, request, send)

    def _hosted(self, sandbox_id: str) -> HostedSandbox:
        hosted = self._fleet.sandboxes.get(sandbox_id)
        if not (hosted and hosted.owner in self._store.valid_keys()):
            raise not_running()
        return hosted

    def _signer(self, target: Target | None, request: Request) -> HostedSandbox:
        """The sandbox whose token signed a URL. With one URL for all sandboxes, only that tells which."""
        if not target:
            self._count_stranger(request)
        for hosted in [self._hosted(target.sandbox_id)] if target else self._fleet.sandboxes.values():
            if access.is_signed_for(hosted.record, request.method, request.query_params):
                return self._hosted(hosted.record.id)
        raise ApiError(401, "The signature is wrong")

    def _count_stranger(self, request: Request) -> None:
        self._refused_rate.count(request.client and request.client.host, time.monotonic())

    def _refusal(self, request: Request, error: ApiError) -> Response:
        if error.status == 401:
            try:
                self._count_stranger(request)
            except ApiError as too_many:
                error = too_many
        return JSONResponse(
            {"code": error.status, "message": str(error).encode(errors="replace").decode()}, error.status
        )


async def _awake(hosted: HostedSandbox) -> HostedSandbox:
    if hosted.record.paused and hosted.record.plan.auto_resume:
        await hosted.resume(settings.DEFAULT_TIMEOUT)
    return hosted
