"""Applies a stream of changes to a new sandbox's files.

The stream is untrusted. No link is followed, and nothing is written or removed in a mount that is not the
sandbox's own, such as a folder of the host.
"""

import errno
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import closing, suppress

from sandbox_agent.fork.records import SECOND, attribute_names, read_changes, read_data
from sandbox_agent.fork.scope import OmissionLog, Scope
from sandbox_agent.shared.files import ContentError
from sandbox_agent.shared.files.entries import ChunkReader
from sandbox_agent.shared.files.unpacking import ExtractMode, TargetFolder, remove_entry
from sandbox_agent.shared.files.writing import write_all
from sandbox_agent.wire import sandbox_pb2 as wire

_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL
_REFUSALS = (errno.EPERM, errno.EACCES, errno.ENOTSUP, errno.EROFS, errno.EXDEV, errno.EINVAL, errno.ENOENT)
"""These leave out one entry or property. Any other error, such as a full disk, fails the fork."""


def apply_changes(chunks: Iterator[bytes], scope: Scope) -> wire.Omissions:
    """Apply the whole stream, and return what could not be made. It blocks.

    Raises:
        OSError: A file could not be written.
        ContentError: The stream is damaged.
    """
    with closing(TargetFolder(os.fsdecode(scope.absolute(b"")), ExtractMode.REPLACE)) as destination:
        try:
            return _Applier(ChunkReader(chunks), scope, destination).run()
        except (OverflowError, ValueError) as error:
            raise ContentError(f"A change is invalid ({error})") from None


class _Applier:
    def __init__(self, stream: ChunkReader, scope: Scope, destination: TargetFolder) -> None:
        self._stream = stream
        self._scope = scope
        self._destination = destination
        self._omissions = OmissionLog(scope)
        self._kept: set[bytes] = set()
        self._data: Iterator[tuple[int, int]] = iter(())
        """What is unread of the current file."""

    def run(self) -> wire.Omissions:
        folders = []
        for change in read_changes(self._stream):
            self._kept.update(change.kept)
            if not change.mode:
                continue
            if stat.S_ISREG(change.mode) and not change.same_as:
                self._data = read_data(self._stream)
            if not (self._scope.holds(change.path) and self._scope.holds(change.same_as or change.path)):
                self._omissions.add(change.path, "in the copy it is mounted from outside the sandbox")
            elif not stat.S_ISDIR(change.mode):
                self._try(change.path, "it cannot be made", self._make_entry, change)
            elif self._try(change.path, "it cannot be made", self._clear_folder, change.path):
                change.ClearField("kept")
                folders.append(change.SerializeToString())
            self._kept.clear()
            for _, length in self._data:
                self._stream.seek(self._stream.tell() + length)
        # Last, since a folder's content would change its times, and its mode might keep that out.
        for change in map(wire.FileChange.FromString, reversed(folders)):
            self._try(change.path, "its properties cannot be set", self._finish_folder, change)
        return self._omissions.message

    def _try(self, path: bytes, what: str, step: Callable[..., object], *arguments: object) -> bool:
        try:
            step(*arguments)
        except OSError as error:
            if error.errno not in _REFUSALS:
                raise OSError(error.errno, error.strerror, self._scope.absolute(path)) from None
            self._omissions.add(path, f"{what}: {error.strerror}")
            return False
        return True

    def _enter(self, path: bytes) -> int:
        return self._destination.enter(path.split(b"/") if path else [])

    def _clear_folder(self, path: bytes) -> None:
        descriptor = os.open(b".", os.O_RDONLY, dir_fd=self._enter(path))
        try:
            for name in set(map(os.fsencode, os.listdir(descriptor))) - self._kept:
                inner = os.path.join(path, name)
                if inner not in self._scope.boundaries:
                    self._try(inner, "it cannot be removed", self._remove, inner, descriptor)
        finally:
            os.close(descriptor)

    def _remove(self, path: bytes, folder: int) -> None:
        if path in self._scope.ancestors or path in self._scope.boundaries:
            raise OSError(errno.EPERM, "A mount is in the way")
        name = os.path.basename(path)
        with suppress(FileNotFoundError):
            remove_entry(name, os.lstat(name, dir_fd=folder), folder)

    def _make_entry(self, change: wire.FileChange) -> None:
        try:
            self._create(change)
        except FileExistsError:
            self._remove(change.path, self._enter(os.path.dirname(change.path)))
            self._create(change)

    def _create(self, change: wire.FileChange) -> None:
        parent, _, name = change.path.rpartition(b"/")
        if change.same_as:
            self._link(change.same_as, parent, name)
            return
        folder = self._enter(parent)
        if stat.S_ISREG(change.mode):
            descriptor = os.open(name, _NEW_FILE, 0o600, dir_fd=folder)
            try:
                self._write(descriptor, change.size)
                if any(each.name == b"security.capability" for each in change.attributes):
                    os.fsync(descriptor)  # A write that FUSE has put off would clear it.
                self._set_properties(descriptor, change)
            finally:
                os.close(descriptor)
            return
        if stat.S_ISLNK(change.mode):
            os.symlink(change.link_target, name, dir_fd=folder)
        else:
            os.mknod(name, stat.S_IFMT(change.mode) | 0o600, change.device, dir_fd=folder)
        self._set_properties(b"/proc/self/fd/%d/%s" % (folder, name), change)

    def _link(self, first: bytes, parent: bytes, name: bytes) -> None:
        first_parent, _, first_name = first.rpartition(b"/")
        source = os.dup(self._enter(first_parent))
        try:
            folder = self._enter(parent)
            os.link(first_name, name, src_dir_fd=source, dst_dir_fd=folder, follow_symlinks=False)
        finally:
            os.close(source)

    def _write(self, descriptor: int, size: int) -> None:
        position = 0
        for offset, length in self._data:
            end = self._stream.tell() + length
            try:
                if offset != position:
                    os.lseek(descriptor, offset, os.SEEK_SET)
                write_all(descriptor, self._stream.take(length))
            except OSError:
                self._stream.seek(end)
                raise
            position = offset + length
        if position != size:
            os.ftruncate(descriptor, size)

    def _finish_folder(self, change: wire.FileChange) -> None:
        descriptor = os.open(b".", os.O_RDONLY, dir_fd=self._enter(change.path))
        try:
            self._set_properties(descriptor, change)
        finally:
            os.close(descriptor)

    def _set_properties(self, file: int | bytes, change: wire.FileChange) -> None:
        """The owner goes first, since a new one clears set-id bits and capabilities. Times go last."""
        path, follow = change.path, isinstance(file, int)
        status = os.stat(file, follow_symlinks=follow)
        is_owned = (status.st_uid, status.st_gid) == (change.uid, change.gid) or self._try(
            path,
            "its owner cannot be set",
            lambda: os.chown(file, change.uid, change.gid, follow_symlinks=follow),
        )
        for name in set(attribute_names(file)).difference(each.name for each in change.attributes):
            self._try(path, "an attribute cannot be removed", _set_attribute, file, name, None)
        for each in change.attributes:
            what = f"its attribute {each.name[:100].decode(errors='replace')} cannot be set"
            self._try(path, what, _set_attribute, file, each.name, each.value)
        # Under another owner, a set-id bit would give another's rights.
        mode = change.mode & (0o7777 if is_owned else 0o1777)
        if not stat.S_ISLNK(change.mode) and (change.attributes or mode != stat.S_IMODE(status.st_mode)):
            self._try(path, "its mode cannot be set", os.chmod, file, mode)
        accessed = change.accessed_seconds * SECOND + change.accessed_nanos
        modified = change.modified_seconds * SECOND + change.modified_nanos
        try:
            os.utime(file, ns=(accessed, modified), follow_symlinks=follow)
        except PermissionError:
            # Without root, folders such as / and /tmp are another's, and a fork has no say in their times.
            if not stat.S_ISDIR(change.mode):
                raise


def _set_attribute(file: int | bytes, name: bytes, value: bytes | None) -> None:
    if value is None:
        os.removexattr(file, name, follow_symlinks=isinstance(file, int))
    else:
        os.setxattr(file, name, value, follow_symlinks=isinstance(file, int))
