"""Walks a sandbox's files, and turns all that differs from its image into a stream of changes.

Volumes are sent whole. Of the root, only entries are sent that are no older than the origin, and for each
folder that is sent, the names that stay. On the kernel's overlay a change to anything first copies up every
folder above it, which moves their status times too. So the walk passes over old folders, and takes as long in
a large image as in a small one.
"""

import errno
import os
import re
import stat
from collections.abc import Generator, Iterator, Mapping
from contextlib import suppress

from sandbox_agent.fork.origin import StartTimes
from sandbox_agent.fork.records import END_OF_DATA, PIECE, SECOND, attribute_names
from sandbox_agent.fork.scope import OmissionLog, Scope
from sandbox_agent.shared.files import CHUNK_BYTES
from sandbox_agent.shared.files.listing import VANISHED, join_chunks
from sandbox_agent.shared.files.reading import READ_FLAGS
from sandbox_agent.shared.files.unpacking import MAX_DEPTH
from sandbox_agent.shared.frames import MAX_FRAME_BYTES, frame
from sandbox_agent.wire import sandbox_pb2 as wire

_SMALL_CHUNK_BYTES = 256 << 10
"""A new agent reuses the memory of such chunks, where larger ones would each cost it page faults."""
_LARGE_FILE_BYTES = 8 << 20
_LARGE_PIECE_BYTES = CHUNK_BYTES - 4096
"""With its header it still fits in one message."""
_NAMES_IN_FRAME = 1000
_ATTRIBUTE_BYTES = MAX_FRAME_BYTES // 2
_TRANSIENT = re.compile(rb"\.farhand-[0-9a-f]{10,16}")
"""The folder of a lasting shell, or a file whose content is still arriving."""

_Entries = list[tuple[bytes, os.stat_result]]


class ChangeSender:
    """Reads one sandbox's changes.

    Args:
        scope: Which files to look at.
        origin: When the root was as its image. None: it has no image, and is sent whole.
        folders: The recorded inodes of the image's folders. None if those cannot be renamed.

    Attributes:
        omissions: What could not be read, once the stream has ended.
    """

    def __init__(self, scope: Scope, origin: StartTimes | None, folders: Mapping[bytes, int] | None) -> None:
        self._scope = scope
        self._origin = origin
        self._since = origin.first_start if origin else 0
        self._folders = folders
        root = scope.root_mount
        self._skips_old_folders = bool(root and root.kind == b"overlay" and b"upperdir=" in root.options)
        self._first_names: dict[tuple[int, int], bytes] = {}
        self.omissions = OmissionLog(scope)

    def chunks(self) -> Generator[bytes, None, None]:
        """Yield the stream. It blocks, and raises OSError if a file fails in the middle."""
        return join_chunks(self._pieces(), _SMALL_CHUNK_BYTES)

    def _pieces(self) -> Iterator[bytes]:
        scope = self._scope
        if not scope.root_mount or scope.root_mount.is_writable:
            yield from self._tree(b"", is_whole=self._origin is None)
        for volume in sorted(scope.volumes):
            yield from self._tree(volume, is_whole=True)
        for path in scope.shared_mounts():
            with suppress(OSError):
                status = os.stat(scope.absolute(path))
                if stat.S_ISDIR(status.st_mode):
                    self.omissions.add(path, "it is mounted from outside the sandbox")
                elif self._origin and status.st_ctime_ns > self._origin.this_start:
                    self.omissions.add(path, "it was changed, but is mounted from outside the sandbox")

    def _tree(self, top: bytes, *, is_whole: bool) -> Iterator[bytes]:
        waiting = [(top, os.stat(self._scope.absolute(top)), is_whole)]
        while waiting:
            folder, status, is_whole = waiting.pop()
            is_whole = is_whole or self._may_have_moved(folder, status)
            try:
                kept, changed, subfolders = self._scan(folder, is_whole)
                is_new = is_whole or status.st_ctime_ns >= self._since
                # The engine gives the folders above a mount other times in each sandbox.
                is_sent = is_new or changed or folder in self._scope.ancestors
                # Asked for again, since FUSE may have had stale times until the folder was read.
                change = self._describe(folder, os.lstat(self._scope.absolute(folder))) if is_sent else None
            except VANISHED:
                continue
            except OSError as error:
                # Without root, much of an image cannot be read. That is no loss if it has not changed.
                if is_whole or status.st_ctime_ns >= self._since:
                    self.omissions.add(folder, f"it cannot be read: {error.strerror}")
                continue
            if change:
                while len(kept) > _NAMES_IN_FRAME:
                    yield frame(wire.FileChange(kept=kept[-_NAMES_IN_FRAME:]))
                    del kept[-_NAMES_IN_FRAME:]
                change.kept.extend(kept)
                yield frame(change)
            for path, found in changed:
                yield from self._entry(path, found)
            waiting += ((path, found, is_whole) for path, found in subfolders)

    def _may_have_moved(self, folder: bytes, status: os.stat_result) -> bool:
        if self._folders is None or status.st_ctime_ns < self._since or folder in self._scope.ancestors:
            return False
        return self._folders.get(folder) != status.st_ino

    def _scan(self, folder: bytes, is_whole: bool) -> tuple[list[bytes], _Entries, _Entries]:
        """The names that stay in a folder, the other entries to send, and the subfolders to look into."""
        kept: list[bytes] = []
        changed: _Entries = []
        subfolders: _Entries = []
        scope, prefix = self._scope, folder and folder + b"/"
        if folder.count(b"/") >= MAX_DEPTH - 1:
            raise OSError(errno.ENAMETOOLONG, f"It lies {MAX_DEPTH} folders deep")
        with os.scandir(scope.absolute(folder)) as entries:
            for entry in entries:
                if (path := prefix + entry.name) in scope.boundaries:
                    kept.append(entry.name)
                    continue
                try:
                    status = entry.stat(follow_symlinks=False)
                except VANISHED:
                    continue
                is_new = is_whole or status.st_ctime_ns >= self._since
                if is_new and _TRANSIENT.fullmatch(entry.name):
                    continue
                if stat.S_ISDIR(status.st_mode):
                    kept.append(entry.name)
                    # The engine has copied up the way to each mount, before the origin.
                    if is_new or not self._skips_old_folders or path in scope.ancestors:
                        subfolders.append((path, status))
                elif is_new:
                    changed.append((path, status))
                else:
                    kept.append(entry.name)
        return kept, changed, subfolders

    def _entry(self, path: bytes, status: os.stat_result) -> Iterator[bytes]:
        identity, descriptor = (status.st_dev, status.st_ino), None
        if status.st_nlink > 1 and (first := self._first_names.get(identity)):
            yield frame(wire.FileChange(path=path, mode=status.st_mode, same_as=first))
            return
        try:
            change = self._describe(path, status)
            if stat.S_ISREG(status.st_mode):
                descriptor = _open_unnoticed(self._scope.absolute(path))
        except VANISHED:
            return
        except OSError as error:
            self.omissions.add(path, f"it cannot be read: {error.strerror}")
            return
        try:
            if status.st_nlink > 1:
                self._first_names[identity] = path
            yield frame(change)
            if descriptor is not None:
                yield from _data(descriptor, status)
        finally:
            if descriptor is not None:
                os.close(descriptor)

    def _describe(self, path: bytes, status: os.stat_result) -> wire.FileChange:
        file = self._scope.absolute(path)
        change = wire.FileChange(
            path=path,
            mode=status.st_mode,
            uid=status.st_uid,
            gid=status.st_gid,
            size=status.st_size,
            device=status.st_rdev,
            link_target=os.readlink(file) if stat.S_ISLNK(status.st_mode) else b"",
        )
        change.modified_seconds, change.modified_nanos = divmod(status.st_mtime_ns, SECOND)
        change.accessed_seconds, change.accessed_nanos = divmod(status.st_atime_ns, SECOND)
        for name in attribute_names(file):
            value = os.getxattr(file, name, follow_symlinks=False)
            if change.ByteSize() + len(value) > _ATTRIBUTE_BYTES:
                self.omissions.add(path, "its extended attributes are too large")
                break
            change.attributes.add(name=name, value=value)
        return change


def _open_unnoticed(file: bytes) -> int:
    """Open a file so that reading leaves its access time alone, if that is allowed."""
    try:
        return os.open(file, READ_FLAGS | os.O_NOFOLLOW | os.O_NOATIME)
    except PermissionError:
        return os.open(file, READ_FLAGS | os.O_NOFOLLOW)


def _data(descriptor: int, status: os.stat_result) -> Iterator[bytes]:
    """Yield a file's data, without its holes."""
    size, offset = status.st_size, 0
    is_sparse = status.st_blocks * 512 < size
    most = _LARGE_PIECE_BYTES if size >= _LARGE_FILE_BYTES else _SMALL_CHUNK_BYTES
    while offset < size:
        end = size
        if is_sparse:
            offset, end = _next_data(descriptor, offset, size)
        if not (data := os.pread(descriptor, max(0, min(end - offset, most)), offset)):
            break
        offset += len(data)
        if is_sparse:  # Not every file system can say where the holes are.
            data = b"" if data == bytes(len(data)) else data.lstrip(b"\0")
        if piece := data.rstrip(b"\0") if is_sparse else data:
            yield PIECE.pack(offset - len(data), len(piece))
            yield piece
    yield END_OF_DATA


def _next_data(descriptor: int, offset: int, size: int) -> tuple[int, int]:
    try:
        start = os.lseek(descriptor, offset, os.SEEK_DATA)
        return start, min(size, os.lseek(descriptor, start, os.SEEK_HOLE))
    except OSError as error:
        return size if error.errno == errno.ENXIO else offset, size
