"""Git's objects as values: file modes, tree entries and changes, and a reader of their content."""

import hashlib
import os
import stat
import subprocess
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import IO, NamedTuple, Self

from harness.workspace.errors import GitError, WorkspaceError
from harness.workspace.git import Git, lines

FILE, EXECUTABLE, LINK, TREE, GITLINK = 0o100644, 0o100755, 0o120000, 0o40000, 0o160000

_QUERIES_AT_ONCE = 64
"""So few that they, and their headers, fit in any system's pipe."""


class TreeEntry(NamedTuple):
    """A stored file's git mode and blob id."""

    mode: int
    blob: bytes


Files = Mapping[bytes, TreeEntry]
"""Stored files by path."""
Entries = Mapping[bytes, TreeEntry | None]
"""Files by path, where None stands for one that is removed."""


class TreeChange(NamedTuple):
    """A path that differs between two trees. An entry is None where there is no file."""

    path: bytes
    old: TreeEntry | None
    new: TreeEntry | None

    @classmethod
    def parse(cls, summary: bytes, path: bytes) -> Self:
        """Reads the two fields of one record of `git diff-tree --raw -z`."""
        old_mode, new_mode, old_blob, new_blob, _ = summary[1:].split()
        old, new = TreeEntry(int(old_mode, 8), old_blob), TreeEntry(int(new_mode, 8), new_blob)
        return cls(path, old if old.mode else None, new if new.mode else None)


class Version(NamedTuple):
    """A file's git mode and content. A link's content is its target."""

    mode: int
    content: bytes


class Header(NamedTuple):
    """An object's type, such as "commit", and its size in bytes."""

    kind: str
    size: int


class ObjectReader:
    """Reads a repository's objects through `git cat-file`, which starts at the first read and stays."""

    def __init__(self, git: Git) -> None:
        self.git = git
        self._readers: dict[str, subprocess.Popen[bytes]] = {}
        self._open = ExitStack()

    def close(self) -> None:
        """Ends the processes that read objects. A later read starts them again."""
        self.interrupt()
        self._readers = {}
        with suppress(BrokenPipeError):
            self._open.close()

    def interrupt(self) -> None:
        """Fails the read that is under way. Any thread may call it."""
        for reader in list(self._readers.values()):
            reader.kill()

    def headers(self, ids: Collection[str]) -> dict[str, Header]:
        """The kind and size of each of these objects that is here and can be read."""
        found, waiting = {}, list(ids)
        while waiting:
            batch = waiting[-_QUERIES_AT_ONCE:]
            del waiting[-_QUERIES_AT_ONCE:]
            answers = self._ask("--batch-check", batch)
            for position, name in enumerate(batch):
                if not (answer := answers.readline().split()):  # This object killed the process.
                    self.close()
                    waiting += batch[position + 1 :]
                    break
                if len(answer) == 3:
                    found[name] = Header(answer[1].decode(), int(answer[2]))
        return found

    def read(self, name: str | bytes) -> bytes:
        """An object's content. Raises WorkspaceError if it is missing or damaged."""
        return next(self.read_all([name]))

    def read_all(self, names: Sequence[str | bytes]) -> Iterator[bytes]:
        """The content of each in turn, asked for in batches. Read nothing else until it has ended."""
        for start in range(0, len(names), _QUERIES_AT_ONCE):
            answers = self._ask("--batch", batch := names[start : start + _QUERIES_AT_ONCE])
            for name in batch:
                header = answers.readline().split()
                content = answers.read(int(header[2])) if len(header) == 3 else None
                if content is None or answers.read(1) != b"\n":
                    self.close()
                    raise self._missing(os.fsdecode(name))
                yield content

    def version(self, entry: TreeEntry | None) -> Version | None:
        """The file that an entry stands for. A folder or a submodule is none."""
        if entry is None or entry.mode in (TREE, GITLINK):
            return None
        return Version(entry.mode, self.read(entry.blob))

    def _missing(self, name: str) -> WorkspaceError:
        return GitError(f"The git object {name} is missing or damaged.")

    def _ask(self, option: str, names: Sequence[str | bytes]) -> IO[bytes]:
        """Sends queries, and returns the stream of their answers."""
        if option not in self._readers:
            started = self.git.start("cat-file", option, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL)
            self._readers[option] = self._open.enter_context(started)
        reader = self._readers[option]
        assert reader.stdin
        assert reader.stdout
        with suppress(BrokenPipeError):  # The caller meets the end of its output.
            reader.stdin.write(lines(names))
            reader.stdin.flush()
        return reader.stdout


def mode_of(file_mode: int) -> int:
    """The git mode for a file's `st_mode`."""
    return LINK if stat.S_ISLNK(file_mode) else EXECUTABLE if file_mode & stat.S_IXUSR else FILE


def object_id(kind: str, content: bytes, id_length: int) -> str:
    """The id that git gives this content, in a repository whose ids have `id_length` digits."""
    digest = hashlib.new("sha256" if id_length == 64 else "sha1", usedforsecurity=False)
    digest.update(b"%s %d\0" % (kind.encode(), len(content)))
    digest.update(content)
    return digest.hexdigest()
