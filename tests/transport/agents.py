"""A real agent as a child process, and a connection to it that a test can cut."""

import asyncio
import contextlib
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from harness.proxy import ProxyManager
from sandbox_agent.shared.tasks import race, stop
from sandbox_agent.shared.token import token_hash

TOKEN = "a token for tests"


class Agent:
    program = ("-m", "sandbox_agent")

    def __init__(self, *arguments):
        # Not under pytest's folder, whose path can be too long for a socket.
        self.folder = Path(tempfile.mkdtemp(prefix="farhand-test-"))
        self.socket = self.folder / "socket"
        self.workdir = self.folder / "work"
        self._arguments = arguments
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        complaints = self.stderr()
        shutil.rmtree(self.folder)
        assert complaints == ""

    def start(self):
        options = [
            f"--socket={self.socket}",
            f"--token-hash={token_hash(TOKEN)}",
            f"--workdir={self.workdir}",
        ]
        with (self.folder / "stderr").open("ab") as stderr:
            self.process = subprocess.Popen(
                [sys.executable, "-I", *self.program, "serve", *options, *self._arguments],
                stdin=subprocess.DEVNULL,
                stderr=stderr,
            )

    def stop(self):
        self.process.terminate()
        self.process.wait(30)

    def stderr(self):
        return (self.folder / "stderr").read_text()

    def memory(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) << 10

    async def ended(self):
        return None if self.process.poll() is None else "The agent's process has ended."

    async def connect(self, address=None, **options):
        return await ProxyManager.connect(address or self.socket, TOKEN, **{"ended": self.ended, **options})


class Cable:
    """Forwards connections to a socket, and drops them all when told to, or after a count of bytes."""

    def __init__(self, target):
        self._target = target
        self.socket = target.with_name(f"cable-{id(self):x}")
        self._tasks = set()
        self._writers = set()
        self._carried = 0
        self.cut_every = None
        self.cuts = 0
        self.is_plugged = True
        self.flowing = asyncio.Event()
        self.flowing.set()

    async def __aenter__(self):
        self._server = await asyncio.start_unix_server(self._accept, self.socket)
        return self

    async def __aexit__(self, *_):
        self._server.close()
        await stop(list(self._tasks))

    def cut(self):
        self.cuts += 1
        self._carried = 0
        for writer in self._writers:
            writer.transport.abort()

    def _accept(self, reader, writer):
        self._tasks.add(asyncio.create_task(self._join(reader, writer)))

    async def _join(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            if self.is_plugged:
                far_reader, far_writer = await asyncio.open_unix_connection(self._target)
                self._writers |= {writer, far_writer}
                try:
                    await race(self._copy(reader, far_writer), self._copy(far_reader, writer))
                finally:
                    self._writers -= {writer, far_writer}
                    far_writer.close()

    async def _copy(self, reader, writer):
        while data := await reader.read(1 << 16):
            await self.flowing.wait()
            self._carried += len(data)
            if self.cut_every and self._carried >= self.cut_every:
                return self.cut()
            writer.write(data)
            await writer.drain()
        return None
