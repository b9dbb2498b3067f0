"""Lists, reads and writes the files of one `.git` folder in a sandbox."""

import os
import posixpath
import re
import stat
from collections.abc import Collection
from functools import partial
from pathlib import Path

from harness.concurrency import finish_in_thread, in_thread
from harness.sandbox import Sandbox, transfer
from harness.workspace.commits import control
from harness.workspace.commits.origin import EXPORT_ID
from harness.workspace.errors import WorkspaceError
from harness.workspace.store.signatures import Signature
from harness.workspace.sync import upload
from harness.workspace.sync.fetch import fetching, retry_as_root
from sandbox_agent.shared.files import packing, worker

MAX_CONTROL_FILES = 20_000
MAX_CONTROL_BYTES = 256 << 20
"""Of the refs, the index and the other control files together."""

_SKIPPED = ("objects", "modules", "hooks", "lfs", "rr-cache", "logs/refs/heads", "logs/refs/remotes")
_OBJECT_FILE = re.compile(r"[0-9a-f]{2}/[0-9a-f]{38,62}|pack/\w[\w.-]{0,150}\.(pack|idx|promisor)", re.ASCII)


class UnreadableError(WorkspaceError):
    """A `.git` is not one that can be stored."""


class SandboxGitDir:
    """One `.git` directory in a sandbox, whose content is untrusted."""

    def __init__(self, box: Sandbox, workdir: str, key: str, staging: Path) -> None:
        """`key` is the folder's path from the workdir. Copies lie in `staging` on the host."""
        self._box = box
        self._workdir = workdir
        self._key = key
        self._staging = staging
        self._path = f"{workdir}/{key}"

    async def list_control(self) -> dict[bytes, Signature] | None:
        """The control files, or None if there is no such folder. A `.git` file is followed in the workdir."""
        try:
            listing = await self._list(self._path, _SKIPPED)
        except FileNotFoundError:
            if await self._read(self._workdir, [self._key], 4096):
                raise UnreadableError("It is a link that leads nowhere.") from None
            return None
        except NotADirectoryError:
            if not await self._follow_file():
                return None
            listing = await self._list(self._path, _SKIPPED)
        paths = (p for p in listing if control.is_control_file(name := os.fsdecode(p)) or name == EXPORT_ID)
        wanted: dict[bytes, Signature] = {path: listing[path] for path in paths}
        if b"HEAD" not in listing or b"commondir" in listing or b"reftable/tables.list" in listing:
            raise UnreadableError(
                "It is no repository, is a linked worktree, or keeps its refs in a reftable."
            )
        if len(wanted) > MAX_CONTROL_FILES or sum(each[1] for each in wanted.values()) > MAX_CONTROL_BYTES:
            raise UnreadableError("Its refs and index are too large.")
        return wanted

    async def list_objects(self) -> dict[str, Signature]:
        """The loose objects and packs, by their paths from `objects`."""
        try:
            listing = await self._list(f"{self._path}/objects", ["info"])
        except (FileNotFoundError, NotADirectoryError):
            return {}
        named = ((os.fsdecode(path), each) for path, each in listing.items() if stat.S_ISREG(each[0]))
        return {name: signature for name, signature in named if _OBJECT_FILE.fullmatch(name)}

    async def read(self, names: Collection[str]) -> dict[str, bytes]:
        """The content of those of these files that exist. A link is never followed, and reads as empty."""
        return await self._read(self._path, names, 2 * MAX_CONTROL_BYTES)

    async def fetch_objects(self, names: Collection[str], into: Path, max_bytes: int) -> None:
        """Copies files of `objects` to the same places in a folder on the host."""

        def move(copies: dict[bytes, bytes]) -> None:
            for name, copy in copies.items():
                if not os.path.islink(copy):
                    (path := into / os.fsdecode(name)).parent.mkdir(exist_ok=True)
                    os.replace(copy, path)

        paths = list(map(os.fsencode, names))
        async with fetching(self._box, f"{self._path}/objects", paths, self._staging, max_bytes) as copies:
            await finish_in_thread(move, copies)

    async def is_folder(self) -> bool:
        """Whether it is neither a link nor a file, given that it exists."""
        return not await self._read(self._workdir, [self._key], 1 << 20)

    async def write(self, source: Path | None, *, remove: Collection[str] = ()) -> None:
        """Removes some entries, and then lays the content of a host's folder over what is left."""
        await upload.remove(self._box, self._workdir, [f"{self._key}/{name}".rstrip("/") for name in remove])
        if source:
            async with worker.producing(packing.pack(str(source))) as chunks:
                await transfer.send_archive(self._box, chunks, f"{self._workdir}/{self._key}", replace=True)

    async def _list(self, path: str, skipped: Collection[str]) -> dict[bytes, transfer.FileStat]:
        return await retry_as_root(partial(transfer.list_files, self._box, path, skip_paths=skipped))

    async def _read(self, folder: str, names: Collection[str], max_bytes: int) -> dict[str, bytes]:
        def read(copies: dict[bytes, bytes]) -> dict[str, bytes]:
            paths = {os.fsdecode(name): Path(os.fsdecode(copy)) for name, copy in copies.items()}
            return {name: b"" if path.is_symlink() else path.read_bytes() for name, path in paths.items()}

        paths = list(map(os.fsencode, names))
        async with fetching(self._box, folder, paths, self._staging, max_bytes) as copies:
            return await in_thread(read, copies) if copies else {}

    async def _follow_file(self) -> bool:
        """Finds the folder that a submodule's `.git` file names. Returns whether there is such a file."""
        content = (await self._read(self._workdir, [self._key], 4096)).get(self._key)
        if content is None:
            return False
        named = re.fullmatch(rb"gitdir: ([^\0\n]+)\n?", content)
        here = posixpath.dirname(f"{self._workdir}/{self._key}")
        self._path = posixpath.normpath(posixpath.join(here, os.fsdecode(named[1]))) if named else ""
        if not self._path.startswith(self._workdir + "/"):
            raise UnreadableError("It is a file that names no folder in the workdir.")
        return True
