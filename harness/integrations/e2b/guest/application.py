"""`GuestApplication`: hands an admitted request for a sandbox's own API to its handler."""

import base64

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Send

from harness.integrations.e2b.background import Background
from harness.integrations.e2b.bodies import limited
from harness.integrations.e2b.errors import ApiError, not_running, unsupported
from harness.integrations.e2b.guest import files, filesystem, rpc
from harness.integrations.e2b.guest.call import GuestCall
from harness.integrations.e2b.guest.processes import ProcessService
from harness.integrations.e2b.guest.watches import WatchService
from harness.integrations.e2b.hosted import HostedSandbox
from harness.integrations.e2b.settings import MAX_UPLOAD_BYTES
from harness.integrations.e2b.store import ServerStore
from harness.sandbox import SandboxLostError


class GuestApplication:
    """Serves /health, /files and the two Connect services, for any sandbox."""

    def __init__(self, store: ServerStore, background: Background) -> None:
        self._endpoints = {
            **ProcessService(store, background).endpoints(),
            **filesystem.endpoints(),
            **WatchService(background).endpoints(),
        }
        self._rpc = rpc.RpcApplication(self._endpoints)

    async def serve(self, hosted: HostedSandbox, request: Request, send: Send) -> None:
        """Answer a request."""
        scope, receive = request.scope, limited(request.receive, MAX_UPLOAD_BYTES)
        try:
            call = GuestCall(hosted, await hosted.box(), _user(hosted, request), _timeout(request))
            match request.method, scope["path"]:
                case "POST", path if path in self._endpoints:
                    token = rpc.CURRENT_CALL.set(call)
                    try:
                        await self._rpc(scope, receive, send)
                    finally:
                        rpc.CURRENT_CALL.reset(token)
                case "GET", "/files":
                    await files.download(call, request, send)
                case "POST", "/files":
                    await (await files.upload(call, Request(scope, receive)))(scope, receive, send)
                case "GET", "/health":
                    await call.box.stat("/")
                    await Response(status_code=204)(scope, receive, send)
                case method, path:
                    raise unsupported(f"{method} {path}")
        except SandboxLostError:
            raise not_running() from None


def _user(hosted: HostedSandbox, request: Request) -> str:
    """A file's URL names its user in the query, which is signed. An RPC has it in Basic authorization."""
    scheme, _, encoded = request.headers.get("authorization", "").partition(" ")
    name = None
    if request.scope["path"] == "/files":
        name = request.query_params.get("username")
    elif scheme.lower() == "basic":
        try:
            name = base64.b64decode(encoded).decode().partition(":")[0]
        except ValueError:
            raise ApiError(400, "The Authorization header is malformed") from None
    return name or hosted.record.plan.profile.user


def _timeout(request: Request) -> float | None:
    text = request.headers.get("connect-timeout-ms", "")
    return (int(text) / 1000 or None) if text.isdecimal() and len(text) <= 10 else None
