"""Reads and writes single files in the user's folder as git sees them: content, executable bit and links."""

import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple, Self

from harness.workspace.select import rules
from harness.workspace.store.objects import EXECUTABLE, LINK, TreeEntry, Version, mode_of, object_id


class Access(NamedTuple):
    """Who may use a file. An id of -1 leaves the default."""

    permissions: int
    user: int = -1
    group: int = -1

    @classmethod
    def of(cls, location: bytes) -> Self | None:
        """The permissions and owner of a regular file, and None for anything else."""
        with suppress(FileNotFoundError, NotADirectoryError):
            if stat.S_ISREG((status := os.lstat(location)).st_mode):
                return cls(stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid)
        return None


class ClashError(Exception):
    """One file cannot be merged. The message says why."""


class Folder:
    """The user's folder, as the target of an apply or an undo."""

    def __init__(self, root: bytes) -> None:
        self.root = root
        self._deleted: set[bytes] = set()
        self._namesakes: dict[str, bytes] = {}

    def locate(self, path: bytes) -> bytes:
        """The absolute path of a file in the folder."""
        return self.root + b"/" + path

    def will_delete(self, path: bytes) -> None:
        """From now on, this file is in the way of no other."""
        self._deleted.add(path)
        self._namesakes[rules.folded(path)] = path

    def read(self, path: bytes, *, writing: bool) -> Version | None:
        """The file at a path, never read through a link. Raises ClashError if something is in the way."""
        if not rules.is_storable(path):
            raise ClashError("it is under .git or outside the folder")
        try:
            for parent in rules.parents(path):
                if not stat.S_ISDIR(os.lstat(self.locate(parent)).st_mode):
                    if parent in self._deleted or not writing:
                        return None
                    raise ClashError(f"{os.fsdecode(parent)!r} is a link or a file in your folder")
            mode = os.lstat(self.locate(path)).st_mode
        except FileNotFoundError:
            return None
        if stat.S_ISLNK(mode) or stat.S_ISREG(mode):
            return None if writing and self._is_renamed_in_case(path) else read_version(self.locate(path))
        if stat.S_ISDIR(mode) and (not writing or self._deleted.issuperset(self._files_under(path))):
            return None
        raise ClashError("you have a folder or a special file of that name")

    def is_plain_folder(self, path: bytes) -> bool:
        """Whether this is a folder, with no link on the way to it."""
        steps = map(self.locate, (*rules.parents(path), path))
        return not any(map(os.path.islink, steps)) and os.path.isdir(self.locate(path))

    def folders_under(self, path: bytes) -> list[bytes]:
        """The folder at a path and all those in it, innermost first. Empty if there is none."""
        if not self.is_plain_folder(path):
            return []
        return [found[len(self.root) + 1 :] for found, _, _ in os.walk(self.locate(path), topdown=False)]

    def make_folder(self, path: bytes, permissions: int | None) -> None:
        """Makes a directory with these permissions, or with the default ones."""
        os.mkdir(self.locate(path))
        if permissions is not None:
            os.chmod(self.locate(path), permissions)

    def restore_empty_folders(self, path: bytes, folders: Mapping[str, int]) -> None:
        """Recreates the empty folders that a file at `path` had replaced. `folders` has their permissions."""
        if (name := os.fsdecode(path)) in folders:
            for inner in sorted(each for each in folders if f"{each}/".startswith(f"{name}/")):
                with suppress(OSError):
                    self.make_folder(os.fsencode(inner), folders[inner])

    def _is_renamed_in_case(self, path: bytes) -> bool:
        """Whether the file system ignores case, and what it finds here is a file to be deleted."""
        other = self._namesakes.get(rules.folded(path))
        if other is None or not os.path.lexists(self.locate(other)):
            return False
        return os.path.samestat(os.lstat(self.locate(path)), os.lstat(self.locate(other)))

    def _files_under(self, folder: bytes) -> Iterator[bytes]:
        for entry in list(os.scandir(self.locate(folder))):
            if entry.is_dir(follow_symlinks=False):
                yield from self._files_under(folder + b"/" + entry.name)
            else:
                yield folder + b"/" + entry.name


def read_version(location: bytes) -> Version | None:
    """None if there is neither a file nor a link."""
    with suppress(FileNotFoundError, NotADirectoryError):
        mode = os.lstat(location).st_mode
        if stat.S_ISLNK(mode):
            return Version(LINK, os.readlink(location))
        if stat.S_ISREG(mode):
            with open(location, "rb") as file:
                return Version(mode_of(mode), file.read())
    return None


def write_version(location: bytes, version: Version) -> None:
    """Makes a new file or link, with the permissions that the umask leaves."""
    if version.mode == LINK:
        os.symlink(version.content, location)
        return
    permissions = 0o777 if version.mode == EXECUTABLE else 0o666
    with open(os.open(location, os.O_WRONLY | os.O_CREAT | os.O_EXCL, permissions), "wb") as file:
        file.write(version.content)


def digest(version: Version | None) -> str | None:
    """Equal for equal versions, and to `digest_of_entry` for the same file in git."""
    return f"{version.mode:o} {object_id('blob', version.content, 40)}" if version else None


def digest_of_entry(entry: TreeEntry | None) -> str | None:
    """A stored file's mode and blob id as one string. None stands for no file."""
    return f"{entry.mode:o} {entry.blob.decode()}" if entry else None


def entry_of_digest(text: str | None) -> TreeEntry | None:
    """The inverse of `digest_of_entry`."""
    return TreeEntry(int(text[:6], 8), text[7:].encode()) if text else None
