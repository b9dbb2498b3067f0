"""Watches a folder, a tree or one file with inotify, and turns the kernel's events into PathChanges."""

import ctypes
import errno
import os
import select
import stat
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from sandbox_agent.process.users import libc
from sandbox_agent.wire import sandbox_pb2 as wire

MAX_FOLDERS = 100_000
"""In one watch. The kernel's own limit, which containers share with their machine, may be lower."""

_MODIFY, _ATTRIB, _MOVED_FROM, _MOVED_TO, _CREATE, _DELETE = 0x2, 0x4, 0x40, 0x80, 0x100, 0x200
_DELETE_SELF, _MOVE_SELF, _OVERFLOW, _IGNORED = 0x400, 0x800, 0x4000, 0x8000
_ONLY_FOLDER, _DONT_FOLLOW, _EXCLUDE_UNLINKED, _IS_FOLDER = 0x1000000, 0x2000000, 0x4000000, 0x40000000
_KINDS = {
    _CREATE: wire.CHANGE_KIND_CREATED,
    _MOVED_TO: wire.CHANGE_KIND_CREATED,
    _MODIFY: wire.CHANGE_KIND_MODIFIED,
    _ATTRIB: wire.CHANGE_KIND_ATTRIBUTES,
    _DELETE: wire.CHANGE_KIND_REMOVED,
    _MOVED_FROM: wire.CHANGE_KIND_REMOVED,
}
_MASK = sum(_KINDS) | _DELETE_SELF | _MOVE_SELF | _ONLY_FOLDER | _DONT_FOLLOW | _EXCLUDE_UNLINKED
_HEADER = struct.Struct("iIII")
_READ_BYTES = 64 << 10
_PAIR_MILLISECONDS = 10
"""How long the second half of a rename is waited for."""
_LIMITS = {errno.ENOSPC: "fs.inotify.max_user_watches", errno.EMFILE: "fs.inotify.max_user_instances"}


class _Event(NamedTuple):
    watch: int
    mask: int
    cookie: int
    name: bytes


class TreeWatcher:
    """One inotify instance. Call `begin`, and then `read` each time that `descriptor` is readable."""

    def __init__(self, recursive: bool) -> None:
        self.descriptor = _checked(libc().inotify_init1(os.O_CLOEXEC | os.O_NONBLOCK))
        self.has_ended = False
        """The watched folder was removed or moved."""
        self._recursive = recursive
        self._root = b""
        self._only: bytes | None = None
        self._folders: dict[int, bytes] = {}

    def close(self) -> None:
        """Remove all watches."""
        os.close(self.descriptor)

    def begin(self, path: bytes) -> None:
        """Watch a path. A file is watched through its folder, since editors replace it as they save."""
        self._root = os.path.realpath(path)
        if not stat.S_ISDIR(os.stat(self._root).st_mode):
            self._root, self._only = os.path.split(self._root)
            self._recursive = False
        self._add(b"")
        self._watch_all()

    def read(self) -> Iterator[wire.PathChange]:
        """Yield the changes that wait."""
        events = self._read_events()
        arrivals = {event.cookie: event for event in events if event.mask & _MOVED_TO}
        paired = set()
        for event in events:
            if event.mask & _OVERFLOW:
                yield from self._recover()
            elif event.watch not in self._folders or event in paired:
                continue
            elif not event.name:
                yield from self._of_folder_itself(event)
            elif self._only is not None:
                if event.name == self._only:
                    yield wire.PathChange(kind=_KINDS[event.mask & ~_IS_FOLDER])
            elif (
                event.mask & _MOVED_FROM and (to := arrivals.get(event.cookie)) and to.watch in self._folders
            ):
                paired.add(to)
                yield from self._renamed(event, to)
            else:
                yield from self._changed(event)

    def _read_events(self) -> list[_Event]:
        events = list(self._parse())
        if events and events[-1].mask & _MOVED_FROM:
            poll = select.poll()
            poll.register(self.descriptor, select.POLLIN)
            poll.poll(_PAIR_MILLISECONDS)
            events += self._parse()
        return events

    def _parse(self) -> Iterator[_Event]:
        with suppress(BlockingIOError):
            data, end = os.read(self.descriptor, _READ_BYTES), 0
            while end < len(data):
                watch, mask, cookie, length = _HEADER.unpack_from(data, end)
                end += _HEADER.size + length
                yield _Event(watch, mask, cookie, data[end - length : end].rstrip(b"\0"))

    def _of_folder_itself(self, event: _Event) -> Iterator[wire.PathChange]:
        """Only the root's end is news. For any other folder, its parent has told."""
        if not self._folders[event.watch] and event.mask & (_DELETE_SELF | _MOVE_SELF | _IGNORED):
            yield self._end()
        elif event.mask & _IGNORED:
            del self._folders[event.watch]

    def _end(self) -> wire.PathChange:
        self.has_ended = True
        self._folders.clear()
        return wire.PathChange(kind=wire.CHANGE_KIND_REMOVED, is_folder=self._only is None)

    def _changed(self, event: _Event) -> Iterator[wire.PathChange]:
        path, is_folder = self._path(event), bool(event.mask & _IS_FOLDER)
        yield wire.PathChange(kind=_KINDS[event.mask & ~_IS_FOLDER], path=path, is_folder=is_folder)
        if is_folder and self._recursive:
            if event.mask & (_CREATE | _MOVED_TO):
                yield from self._enter(path)
            elif event.mask & _MOVED_FROM:
                for watch in self._under(path):
                    self._forget(watch)

    def _renamed(self, source: _Event, target: _Event) -> Iterator[wire.PathChange]:
        old, new, is_folder = self._path(source), self._path(target), bool(source.mask & _IS_FOLDER)
        yield wire.PathChange(kind=wire.CHANGE_KIND_RENAMED, path=new, old_path=old, is_folder=is_folder)
        if is_folder and self._recursive:
            for watch in self._under(old):
                self._folders[watch] = new + self._folders[watch][len(old) :]
            # It may hold folders that were made just before the rename, and so were not found.
            yield from self._enter(new)

    def _recover(self) -> Iterator[wire.PathChange]:
        """After lost events, folders may have come, gone or moved."""
        stale, self._folders = self._folders, {}
        try:
            self._add(b"")
        except FileNotFoundError:
            yield wire.PathChange(kind=wire.CHANGE_KIND_OVERFLOW)
            yield self._end()
            return
        self._watch_all()
        for watch in stale.keys() - self._folders.keys():
            self._forget(watch)
        yield wire.PathChange(kind=wire.CHANGE_KIND_OVERFLOW)

    def _watch_all(self) -> None:
        for _ in self._enter(b"") if self._recursive else ():
            pass

    def _enter(self, top: bytes) -> Iterator[wire.PathChange]:
        """Watch a tree. What its new folders hold may have come before their watches, so yield that."""
        folders = [top]
        while folders:
            folder = folders.pop()
            with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                is_new = self._add(folder)
                with os.scandir(os.path.join(self._root, folder)) as entries:
                    for entry in entries:
                        path, is_folder = (
                            os.path.join(folder, entry.name),
                            entry.is_dir(follow_symlinks=False),
                        )
                        if is_new:
                            yield wire.PathChange(
                                kind=wire.CHANGE_KIND_CREATED, path=path, is_folder=is_folder
                            )
                        if is_folder:
                            folders.append(path)

    def _add(self, folder: bytes) -> bool:
        """Watch one folder, and say whether it was not watched before."""
        if len(self._folders) >= MAX_FOLDERS:
            raise OSError(errno.ENOSPC, f"A watch covers at most {MAX_FOLDERS:,} folders")
        path = os.path.join(self._root, folder) if folder else self._root
        watch = _checked(libc().inotify_add_watch(self.descriptor, path, _MASK))
        is_new = watch not in self._folders
        self._folders[watch] = folder
        return is_new

    def _forget(self, watch: int) -> None:
        self._folders.pop(watch, None)
        libc().inotify_rm_watch(self.descriptor, watch)

    def _under(self, top: bytes) -> list[int]:
        return [watch for watch, path in self._folders.items() if path == top or path.startswith(top + b"/")]

    def _path(self, event: _Event) -> bytes:
        return os.path.join(self._folders[event.watch], event.name)


def _checked(result: int) -> int:
    if result >= 0:
        return result
    number = ctypes.get_errno()
    limit = _LIMITS.get(number)
    raise OSError(number, f"The machine's limit {limit} is reached" if limit else os.strerror(number))
