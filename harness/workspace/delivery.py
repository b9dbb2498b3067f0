"""Writes stored files into a sandbox."""

import os
import subprocess
from collections.abc import AsyncGenerator, Collection, Iterable
from contextlib import aclosing

from anyio import to_thread

from harness.sandbox import Sandbox, transfer
from harness.workspace.layout import Layout, Manifest
from harness.workspace.repository import Repository


async def send_surroundings(box: Sandbox, layout: Layout, manifest: Manifest) -> None:
    """Sends what no checkpoint holds: history, empty folders and included dependencies."""
    source, workdir = manifest.spec.source or "", manifest.spec.workdir
    if manifest.git_folders:
        await remove(box, workdir, map(os.fsencode, manifest.git_folders))
    if layout.overlay.is_dir() and os.listdir(layout.overlay):
        await transfer.upload(box, layout.overlay, workdir)
    for folder in manifest.dependencies:
        if os.path.isdir(location := os.path.join(source, folder)) and not os.path.islink(location):
            await transfer.upload(box, location, f"{workdir}/{folder}")


async def send_files(
    box: Sandbox, workdir: str, repository: Repository, commit: str, only: Collection[bytes] | None = None
) -> None:
    dated = await to_thread.run_sync(repository.for_archive, commit, only)
    async with aclosing(_archive(repository, dated)) as chunks:
        await transfer.send_archive(box, chunks, workdir)


async def remove(box: Sandbox, workdir: str, paths: Iterable[bytes]) -> None:
    await transfer.remove(box, workdir, paths)


async def _archive(repository: Repository, commit: str) -> AsyncGenerator[bytes, None]:
    with repository.git.start("archive", "--format=tar", commit, stderr=subprocess.PIPE) as process:
        assert process.stdout
        assert process.stderr
        while chunk := await to_thread.run_sync(process.stdout.read, 1 << 20):
            yield chunk
        complaint = await to_thread.run_sync(process.stderr.read)
    if process.returncode:
        raise repository.git.failure("archive", complaint)
