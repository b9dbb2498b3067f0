"""A web service that gives each of its users a sandbox.

    pip install fastapi uvicorn
    USER_TOKENS='{"ada": "a-long-secret"}' uvicorn examples.service:create_app --factory
    curl -H 'Authorization: Bearer a-long-secret' --data-binary 'uname -a' localhost:8000/run

No request names a user or a sandbox: the token alone decides whose sandbox runs the command.
"""

import asyncio
import hashlib
import json
import logging
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Annotated

from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from harness.errors import HarnessError, UsageError
from harness.sandbox import Sandbox, SandboxLostError, SandboxSpec

logger = logging.getLogger(__name__)

MAX_SCRIPT_BYTES = 256 << 10
MAX_OUTPUT_BYTES = 64 << 10
MAX_COMMANDS_A_USER = 4
COMMAND_SECONDS = 60


@dataclass
class Seat:
    box: Sandbox | None = None
    starting: asyncio.Lock = field(default_factory=asyncio.Lock)
    commands: int = 0
    expiry: asyncio.TimerHandle | None = None


class Sandboxes:
    """At most one for each user, and `capacity` in all. One that sits idle is destroyed."""

    def __init__(self, spec: SandboxSpec, capacity: int, idle_seconds: float) -> None:
        self._spec = spec
        self._capacity = capacity
        self._idle_seconds = idle_seconds
        self._seats: dict[str, Seat] = {}
        self._leaving: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def use(self, user: str) -> AsyncIterator[Sandbox]:
        seat = self._take_seat(user)
        try:
            async with seat.starting:
                seat.box = seat.box or await Sandbox.create(self._spec)
            yield seat.box
        finally:
            seat.commands -= 1
            if not seat.commands:
                works = seat.box is not None and seat.box.operations.failure is None
                if works:
                    loop = asyncio.get_running_loop()
                    seat.expiry = loop.call_later(self._idle_seconds, self._release, user)
                else:
                    self._release(user)

    async def aclose(self) -> None:
        for user in list(self._seats):
            self._release(user)
        await asyncio.gather(*self._leaving)

    def _take_seat(self, user: str) -> Seat:
        """With no await in it, so two requests cannot both take the last seat."""
        if user not in self._seats and len(self._seats) + len(self._leaving) >= self._capacity:
            raise HTTPException(503, "All sandboxes are in use.", {"Retry-After": "10"})
        seat = self._seats.setdefault(user, Seat())
        if seat.commands >= MAX_COMMANDS_A_USER:
            raise HTTPException(429, f"You have {MAX_COMMANDS_A_USER} commands running already.")
        if seat.expiry:
            seat.expiry.cancel()
        seat.commands += 1
        return seat

    def _release(self, user: str) -> None:
        seat = self._seats.pop(user)
        if seat.expiry:
            seat.expiry.cancel()
        if seat.box:
            task = asyncio.create_task(seat.box.destroy())
            self._leaving.add(task)
            task.add_done_callback(self._leaving.discard)


def create_app(
    tokens: Mapping[str, str] | None = None,
    *,
    capacity: int = 32,
    idle_seconds: float = 300,
    labels: Mapping[str, str] | None = None,
) -> FastAPI:
    """`tokens` has each user's secret. Put your own sign-in in place of `signed_in`."""
    tokens = json.loads(os.environ["USER_TOKENS"]) if tokens is None else tokens
    users = {digest(token): user for user, token in tokens.items()}
    # If this process is killed, each sandbox removes itself when its lease ends.
    spec = SandboxSpec(user="nobody", memory="512m", cpus=1, processes=256, lease=60, labels=labels or {})
    sandboxes = Sandboxes(spec, capacity, idle_seconds)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        yield
        await sandboxes.aclose()

    async def signed_in(bearer: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]) -> str:
        if (user := users.get(digest(bearer.credentials))) is None:
            raise HTTPException(401, "That token is not known.", {"WWW-Authenticate": "Bearer"})
        return user

    app = FastAPI(lifespan=lifespan)

    @app.post("/run")
    async def run(request: Request, user: Annotated[str, Depends(signed_in)]) -> dict[str, object]:
        """The body is a shell script."""
        script = await read_script(request)
        try:
            async with sandboxes.use(user) as box:
                done = await box.run(
                    script, timeout=COMMAND_SECONDS, merge_output=True, max_output=MAX_OUTPUT_BYTES
                )
        except UsageError as error:
            raise HTTPException(400, str(error)) from error
        except SandboxLostError as error:
            raise HTTPException(410, "Your sandbox was lost. The next command gets a new one.") from error
        except HarnessError as error:
            logger.exception("A command failed for %r", user)
            raise HTTPException(503 if error.retry_safe else 500, "The command gave no result.") from error
        return {
            "exit_code": done.exit_code,
            "output": done.stdout.decode(errors="replace"),
            "truncated": done.truncated,
            "timed_out": done.timed_out,
        }

    return app


def digest(token: str) -> bytes:
    """Looking up a hash takes no longer for a guess that is nearly right."""
    return hashlib.sha256(token.encode()).digest()


async def read_script(request: Request) -> str:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_SCRIPT_BYTES:
            raise HTTPException(413, f"A script is at most {MAX_SCRIPT_BYTES:,} bytes.")
    try:
        return body.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise HTTPException(400, "A script is UTF-8 text.") from error
