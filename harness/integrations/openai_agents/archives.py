"""Packs and unpacks a workspace as the tar file of the SDK's snapshots. It is never unpacked on the host."""

import io
import shutil
import tarfile
import tempfile
from collections.abc import AsyncIterator, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

from agents.sandbox.errors import WorkspaceArchiveReadError, WorkspaceArchiveWriteError
from agents.sandbox.util import tar_utils

from harness.concurrency import in_thread
from harness.errors import HarnessError
from harness.sandbox import Sandbox
from harness.sandbox.transfer import fetch_archive, send_archive
from sandbox_agent.shared.files import CHUNK_BYTES


async def chunks(stream: io.IOBase) -> AsyncIterator[bytes]:
    """Read a blocking stream in pieces, in a thread."""
    while chunk := await in_thread(cast(IO[bytes], stream).read, CHUNK_BYTES):
        yield chunk


async def pack(box: Sandbox, root: Path, left_out: Collection[Path]) -> io.IOBase:
    """A tar file of the sandbox's `root`, without the paths in `left_out`. The caller closes it."""
    with _raising(WorkspaceArchiveReadError, root), tempfile.TemporaryFile() as whole:

        async def store(chunk: bytes) -> None:
            await in_thread(whole.write, chunk)

        await fetch_archive(box, root, store)
        return await in_thread(_rewritten, whole, left_out)


async def checked(data: io.IOBase, root: Path, protected: Collection[Path]) -> io.IOBase:
    """An uncompressed copy of an archive that the SDK finds safe.

    Links may lead out of the workspace, as those of a virtual environment do. No entry lies below one.
    """

    def check() -> io.IOBase:
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(cast(IO[bytes], data), copy)
            copy.seek(0)
            with tarfile.open(fileobj=copy) as archive:
                tar_utils.validate_tarfile(archive, reject_rel_paths=protected)
            return _rewritten(copy, ())

    with _raising(WorkspaceArchiveWriteError, root):
        return await in_thread(check)


async def unpack(box: Sandbox, archive: io.IOBase, root: Path) -> None:
    """Extract a tar file into the sandbox's `root`."""
    with _raising(WorkspaceArchiveWriteError, root):
        await send_archive(box, chunks(archive), root, replace=True)


def _rewritten(source: IO[bytes], left_out: Collection[Path]) -> io.IOBase:
    source.seek(0)
    result = tempfile.TemporaryFile()  # noqa: SIM115 (the caller closes it)
    with tarfile.open(fileobj=source) as old, tarfile.open(fileobj=result, mode="w") as new:
        # A file that changed while it was packed comes twice, and the SDK refuses that.
        for member in {member.name: member for member in old}.values():
            if not tar_utils.should_skip_tar_member(member.name, skip_rel_paths=left_out, root_name=None):
                member.mode &= 0o777 if member.isreg() else 0o7777
                new.addfile(member, old.extractfile(member) if member.isreg() else None)
    result.seek(0)
    return cast(io.IOBase, result)


@contextmanager
def _raising(
    kind: type[WorkspaceArchiveReadError | WorkspaceArchiveWriteError], root: Path
) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, HarnessError, tarfile.TarError, tar_utils.UnsafeTarMemberError) as error:
        raise kind(path=root, cause=error, context={"reason": str(error)}) from error
