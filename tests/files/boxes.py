"""Stand-ins for a Sandbox: the real operations in this process, and a sandbox that lies."""

import asyncio
import io
import itertools
import os
import stat
import tarfile

from harness.sandbox import transfer
from sandbox_agent.wire import sandbox_pb2 as wire


class Transfers:
    read_file = transfer.read_file
    write_file = transfer.write_file
    view_image = transfer.view_image
    upload = transfer.upload
    download = transfer.download


class LocalBox(Transfers):
    def __init__(self, manager):
        self.manager = manager
        self.performed = 0
        self._numbers = itertools.count()

    async def perform(self, operation, *, source=None, sink=None):
        self.performed += 1
        operation.version, operation.boot_id = 1, self.manager.boot_id
        operation.id = f"test.{next(self._numbers)}"
        operation.streamed_input, operation.streamed_output = source is not None, sink is not None
        results = asyncio.Queue()
        self.manager.submit(operation, lambda u: u.HasField("result") and results.put_nowait(u.result))
        try:
            if source is not None:
                await self.manager.feed(operation.id, source)
            if sink is not None:
                async for chunk in self.manager.fetch(operation.id):
                    await sink(chunk)
            return await results.get()
        except BaseException:
            self.manager.cancel(operation.id)
            await results.get()
            raise
        finally:
            self.manager.acknowledge(operation.id)


class LyingBox(Transfers):
    def __init__(self, chunks=(), result=None):
        self._chunks = chunks
        self._result = result or wire.Result(done=wire.Done())

    async def perform(self, operation, *, source=None, sink=None):
        for chunk in self._chunks if sink else ():
            await sink(chunk)
        return self._result


def entry(name, data=b"", **fields):
    header = tarfile.TarInfo(name)
    header.size = len(data)
    for field, value in fields.items():
        setattr(header, field, value)
    return header.tobuf(tarfile.PAX_FORMAT) + data + bytes(-len(data) % 512)


def folder_archive(*entries):
    return entry(".", type=tarfile.DIRTYPE) + b"".join(entries) + bytes(1024)


async def stream(data, size=1000):
    file = io.BytesIO(data)
    while chunk := file.read(size):
        yield chunk


def snapshot(root):
    """All that a copy of a folder should keep."""
    found = {}
    for folder, folders, files in os.walk(root):
        for path in (os.path.join(folder, name) for name in folders + files):
            status = os.lstat(path)
            if stat.S_ISLNK(status.st_mode):
                kept = os.readlink(path)
            elif stat.S_ISREG(status.st_mode):
                with open(path, "rb") as file:
                    kept = (status.st_mode, int(status.st_mtime), file.read())
            else:
                kept = status.st_mode
            found[os.path.relpath(path, root)] = kept
    return found


def make_project(root):
    (root / "src/deep/er").mkdir(parents=True)
    (root / "empty").mkdir()
    (root / "private").mkdir(mode=0o700)
    (root / "src/deep/er/crlf.txt").write_bytes(b"a\r\nb\r\n")
    (root / "src/nothing").touch()
    (root / "src" / ("long" * 60)).write_text("long name")
    (root / "large.bin").write_bytes(os.urandom(3_000_001))
    (root / "run.sh").write_text("#!/bin/sh\n")
    (root / "run.sh").chmod(0o755)
    os.utime(root / "run.sh", (0, 1_000_000_000))
    (root / "sp ace\nnewline é").write_text("odd")
    (root / os.fsdecode(b"latin-\xe9")).write_text("not UTF-8")
    (root / "link").symlink_to("src/deep")
    (root / "dangling").symlink_to("/no/where/" + "x" * 150)
    os.link(root / "run.sh", root / "hard")
    return root
