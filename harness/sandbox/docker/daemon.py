"""The connection to a Docker daemon, which all of a process's sandboxes share."""

import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any, Concatenate, ParamSpec, TypeVar

import anyio
import docker
import docker.errors
import requests
from anyio.lowlevel import RunVar
from docker.context import ContextAPI
from docker.utils import kwargs_from_env

from harness.errors import UsageError
from harness.sandbox.errors import EngineError, EngineUnavailableError
from harness.sandbox.lifetime import in_thread

P = ParamSpec("P")
T = TypeVar("T")

WORKERS = 8
TIMEOUT_SECONDS = 120
_VARIABLES = ("DOCKER_HOST", "DOCKER_CONTEXT", "DOCKER_CONFIG", "DOCKER_CERT_PATH", "DOCKER_TLS_VERIFY")
_long_calls: RunVar[anyio.CapacityLimiter] = RunVar("farhand-long-calls")
_starts: RunVar[anyio.Semaphore] = RunVar("farhand-starts")


class _Client(docker.APIClient):
    def merge_environment_settings(self, url: Any, proxies: Any, stream: Any, verify: Any, cert: Any) -> Any:
        # Left alone, requests would trust REQUESTS_CA_BUNDLE in place of the daemon's own authority.
        return super().merge_environment_settings(url, proxies, stream, self.verify, cert)


class Daemon:
    """docker-py blocks, so requests run on a few threads of its own, and never on the host's."""

    def __init__(self, host: str | None, context: str | None) -> None:
        self._host = host
        self._context = context
        self._workers = ThreadPoolExecutor(WORKERS, thread_name_prefix="farhand-docker")
        self._askers = ThreadPoolExecutor(2, thread_name_prefix="farhand-docker-ask")

    @staticmethod
    def find(host: str | None = None, context: str | None = None) -> "Daemon":
        """The daemon at this address or context; by default, the one that the `docker` command would use."""
        return _shared(host, context, os.getpid(), *map(os.environ.get, _VARIABLES))

    async def call(
        self, request: Callable[Concatenate[docker.APIClient, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        return await in_thread(lambda: self._perform(request, *args, **kwargs), self._workers)

    async def ask(self, request: Callable[[docker.APIClient], T]) -> T:
        """For a quick question, which must not queue behind a hundred starts or removals."""
        return await in_thread(lambda: self._perform(request), self._askers)

    def start_places(self) -> anyio.Semaphore:
        """Agents that all boot at once starve each other, and each has only so long to answer."""
        if not (places := _starts.get(None)):
            _starts.set(places := anyio.Semaphore(WORKERS))
        return places

    async def call_at_length(
        self, request: Callable[Concatenate[docker.APIClient, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """For pulls and builds. They hold up no other call, and neither a cancellation nor an exit waits."""
        if not (limiter := _long_calls.get(None)):
            _long_calls.set(limiter := anyio.CapacityLimiter(WORKERS))
        return await anyio.to_thread.run_sync(
            lambda: self._perform(request, *args, **kwargs), abandon_on_cancel=True, limiter=limiter
        )

    def _perform(
        self, request: Callable[Concatenate[docker.APIClient, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        with self.session() as api:
            return request(api, *args, **kwargs)

    @contextmanager
    def session(self) -> Iterator[docker.APIClient]:
        """The blocking client, with its errors turned into Farhand's."""
        try:
            yield self._api
        except docker.errors.APIError as error:
            raise EngineError(f"Docker refused: {error.explanation or error}") from error
        except (docker.errors.DockerException, requests.RequestException) as error:
            raise EngineUnavailableError(self._advice(error)) from error

    @cached_property
    def _api(self) -> docker.APIClient:
        environment = {**os.environ, "DOCKER_HOST": self._host} if self._host else os.environ
        settings = {} if self._context else kwargs_from_env(environment=environment)
        if "base_url" not in settings:
            # Given a name that it does not know, docker-py would quietly take the default daemon.
            context = self._context or os.environ.get("DOCKER_CONTEXT")
            if context and not ContextAPI.get_context(context):
                raise UsageError(f"Docker has no context named {context!r}. `docker context ls` shows them.")
            settings |= ContextAPI.kwargs_from_context(context)
        return _Client(timeout=TIMEOUT_SECONDS, **settings)

    # What follows blocks when first read, so read it inside `call` or `session`.

    @cached_property
    def info(self) -> dict[str, Any]:
        return self._api.info()

    @property
    def architecture(self) -> str:
        machine: str = self.info["Architecture"]
        return {"x86_64": "amd64", "aarch64": "arm64"}.get(machine, machine)

    @property
    def is_local(self) -> bool:
        return self._api.base_url == "http+docker://localhost"

    @property
    def shares_kernel(self) -> bool:
        """False for a remote daemon, and for one in a virtual machine, as Docker Desktop's is."""
        return (
            sys.platform == "linux"
            and self.is_local
            and self.info["KernelVersion"] == os.uname().release
            and "Docker Desktop" not in self.info["OperatingSystem"]
        )

    def has_security_option(self, name: str) -> bool:
        return any(f"name={name}" in option.split(",") for option in self.info.get("SecurityOptions") or ())

    def _advice(self, error: BaseException) -> str:
        where = (
            self._host or self._context or os.environ.get("DOCKER_HOST") or os.environ.get("DOCKER_CONTEXT")
        )
        name = f"Docker ({where})" if where else "Docker"
        while (cause := error.__cause__ or error.__context__) and not getattr(error, "errno", None):
            error = cause
        match error:
            case PermissionError():
                return f"This user may not use {name}. Join the `docker` group, or use rootless Docker."
            case FileNotFoundError() | ConnectionError():
                return f"{name} is not running. Start it, or point DOCKER_HOST at an engine that runs."
            case _:
                return f"{name} cannot be reached: {error}. Check that `docker info` works."


@cache
def _shared(host: str | None, context: str | None, *circumstances: object) -> Daemon:
    return Daemon(host, context)
