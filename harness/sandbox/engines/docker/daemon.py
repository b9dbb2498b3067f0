"""Runs blocking Docker requests in threads, over one client that all of a process's sandboxes share."""

from __future__ import annotations

import asyncio
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar
from weakref import WeakValueDictionary

from harness.concurrency import in_daemon_thread, in_executor

if TYPE_CHECKING:
    from harness.sandbox.engines.docker.client import Client

P = ParamSpec("P")
T = TypeVar("T")

WORKERS = 8
_VARIABLES = ("DOCKER_HOST", "DOCKER_CONTEXT", "DOCKER_CONFIG", "DOCKER_CERT_PATH", "DOCKER_TLS_VERIFY")
_semaphores: WeakValueDictionary[tuple[asyncio.AbstractEventLoop, str], asyncio.Semaphore] = (
    WeakValueDictionary()
)


class Daemon:
    """One Docker daemon. Its requests run on threads of its own, so they never use up the program's."""

    def __init__(self, host: str | None, context: str | None) -> None:
        self._host = host
        self._context = context
        self._workers = ThreadPoolExecutor(WORKERS, thread_name_prefix="farhand-docker")
        self._query_workers = ThreadPoolExecutor(2, thread_name_prefix="farhand-docker-query")

    @staticmethod
    def find(host: str | None = None, context: str | None = None) -> Daemon:
        """The daemon at this address or context; by default, the one that the `docker` command would use."""
        return _shared(host, context, os.getpid(), *map(os.environ.get, _VARIABLES))

    async def call(
        self, request: Callable[Concatenate[Client, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Run `request(client, *args, **kwargs)` in a thread. Raises EngineError if Docker fails it."""
        return await in_executor(self._workers, lambda: self._perform(request, *args, **kwargs))

    async def query(self, request: Callable[[Client], T]) -> T:
        """Do as `call`, for a quick request that must not queue behind many starts or removals."""
        return await in_executor(self._query_workers, lambda: self._perform(request))

    def start_slots(self) -> asyncio.Semaphore:
        """Limits how many sandboxes start at once, since too many would starve each other and time out."""
        return _slots("starts")

    async def call_without_timeout(
        self, request: Callable[Concatenate[Client, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Do as `call`, for a pull or a build. It holds up no other call, and no exit waits for it."""
        async with _slots("long calls"):
            return await in_daemon_thread(lambda: self._perform(request, *args, **kwargs))

    def _perform(self, request: Callable[Concatenate[Client, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        with self.session() as api:
            return request(api, *args, **kwargs)

    @contextmanager
    def session(self) -> Iterator[Client]:
        """The blocking client, with its errors turned into Farhand's."""
        with self._api.translated_errors():
            yield self._api

    @cached_property
    def _api(self) -> Client:
        from harness.sandbox.engines.docker.client import Client

        return Client(self._host, self._context)

    # What follows blocks when first read, so read it inside `call` or `session`.

    @cached_property
    def info(self) -> dict[str, Any]:
        """What `docker info` reports."""
        return self._api.info()

    @property
    def architecture(self) -> str:
        """Such as "amd64" or "arm64"."""
        machine: str = self.info["Architecture"]
        return {"x86_64": "amd64", "aarch64": "arm64"}.get(machine, machine)

    @property
    def is_local(self) -> bool:
        """Whether the daemon is reached through a Unix socket."""
        return self._api.base_url == "http+docker://localhost"

    @property
    def shares_kernel(self) -> bool:
        """False for a remote daemon, and for one in a virtual machine, as Docker Desktop's is."""
        return self.keeps_owners and "Docker Desktop" not in self.info["OperatingSystem"]

    @property
    def keeps_owners(self) -> bool:
        """Whether what root makes in a mount is root's here too. So it is under Docker Desktop on WSL2."""
        return sys.platform == "linux" and self.is_local and self.info["KernelVersion"] == os.uname().release

    def has_security_option(self, name: str) -> bool:
        """Whether `docker info` lists a security option, such as "rootless" or "selinux"."""
        return any(f"name={name}" in option.split(",") for option in self.info.get("SecurityOptions") or ())


def _slots(purpose: str) -> asyncio.Semaphore:
    """The running loop's semaphore for a purpose. It is dropped while nobody holds it or waits for it."""
    return _semaphores.setdefault((asyncio.get_running_loop(), purpose), asyncio.Semaphore(WORKERS))


@cache
def _shared(host: str | None, context: str | None, *circumstances: object) -> Daemon:
    return Daemon(host, context)
