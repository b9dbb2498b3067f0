"""The reaper: a process that outlives its host, to remove the networks and volumes of the host's groups.

Containers end with their lease and remove themselves, but Docker removes no network and no shared volume.
While the host lives, the reaper is a shell that reads ids from a pipe. Only if the pipe closes with groups
left does it become this program, which waits for each to end. It is in a session of its own, and is not the
host's child, so what kills the host and its process group spares it.
"""

import asyncio
import json
import logging
import os
import subprocess
import sys
import threading
from functools import cache
from typing import TYPE_CHECKING

from harness.errors import HarnessError

if TYPE_CHECKING:
    from harness.sandbox.engines.docker.engine import DockerEngine

logger = logging.getLogger(__name__)

_SCRIPT = """\
exec 3<&0
(while read -r line; do ids=$line; done; [ -z "$ids" ] || exec "$@" $ids) <&3 &
"""
_POLL_SECONDS = 1.0
_FAILURES_ALLOWED = 600
"""In a row, so that it outlasts a restart of the engine."""


class Reaper:
    """The host's side: tells the reaper of one engine which groups exist. Its methods block briefly."""

    def __init__(self, options: str) -> None:
        self._options = options
        self._ids: set[str] = set()
        self._pipe: int | None = None
        self._lock = threading.Lock()

    @staticmethod
    def of(host: str | None, context: str | None) -> "Reaper":
        """This process's reaper for a daemon. No process is started until there is a group."""
        circumstances = (os.getpid(), os.environ.get("DOCKER_HOST"), os.environ.get("DOCKER_CONTEXT"))
        return _shared(json.dumps({"host": host, "context": context}), *circumstances)

    def watch(self, group_id: str) -> None:
        """Have a group removed once both this process and the group have ended."""
        with self._lock:
            self._ids.add(group_id)
            self._send()

    def forget(self, group_id: str) -> None:
        """Note that a group has been removed."""
        with self._lock:
            if group_id in self._ids:
                self._ids.remove(group_id)
                self._send()

    def hand_over(self, group_id: str) -> None:
        """Have a watched group removed once it has ended, even if this process still lives then."""
        if group_id in self._ids:
            own = Reaper(self._options)
            own.watch(group_id)
            if own._pipe:
                os.close(own._pipe)
                self.forget(group_id)

    def _send(self) -> None:
        for _ in range(2):  # Someone may have killed the last one.
            try:
                self._pipe = self._pipe or self._spawn()
                with open(self._pipe, "w", closefd=False) as pipe:
                    print(*self._ids, file=pipe)
                return
            except OSError as error:
                logger.debug("The reaper cannot be reached: %s", error)
                if self._pipe:
                    os.close(self._pipe)
                self._pipe = None

    def _spawn(self) -> int:
        reading, writing = os.pipe()
        try:
            subprocess.run(
                ["/bin/sh", "-c", _SCRIPT, "farhand-reaper", sys.executable, "-m", __name__, self._options],
                stdin=reading,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(os.path.isabs, sys.path))},
                start_new_session=True,
            )
        except OSError:
            os.close(writing)
            raise
        finally:
            os.close(reading)
        return writing


@cache
def _shared(options: str, *circumstances: object) -> Reaper:
    return Reaper(options)


async def reap(engine: "DockerEngine", ids: set[str]) -> None:
    """Remove each of these groups once its main container no longer runs."""
    failures = 0
    while ids and failures < _FAILURES_ALLOWED:
        # First of all too: the engine may still be working on the dead host's last requests.
        await asyncio.sleep(_POLL_SECONDS)
        try:
            for group_id in ids - {info.id for info in await engine.list() if info.state == "running"}:
                await engine.remove(group_id)
                ids.remove(group_id)
            failures = 0
        except HarnessError:
            failures += 1


if __name__ == "__main__":
    from harness.sandbox.engines.docker.engine import DockerEngine

    asyncio.run(reap(DockerEngine(json.loads(sys.argv[1])), set(sys.argv[2:])))
