"""A temporary repository of Farhand's own, in which git objects are read, checked and made."""

import os
import re
import subprocess
import threading
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from harness.workspace.errors import GitError
from harness.workspace.git import Git, initialise, lines, quote, records
from harness.workspace.store.compaction import scratch_folder
from harness.workspace.store.objects import (
    TREE,
    Entries,
    ObjectReader,
    TreeChange,
    TreeEntry,
    Version,
    object_id,
)

MAX_OBJECT_BYTES = 1 << 30

_MAX_LISTING_BYTES = 256 << 20
_MAX_LISTING_SECONDS = 60


class RawCommit(NamedTuple):
    """A commit's fields, undecoded."""

    tree: str
    parents: list[str]
    author: bytes
    committer: bytes
    encoding: bytes
    message: bytes


def format_config(id_length: int) -> str:
    """The settings of a repository whose ids have this many digits."""
    if id_length == 64:
        return "[core]\n    repositoryformatversion = 1\n[extensions]\n    objectformat = sha256\n"
    return "[core]\n    repositoryformatversion = 0\n"


def parse_commit(content: bytes) -> RawCommit:
    """Takes a commit apart. A header that is missing is empty."""
    headers, _, message = content.partition(b"\n\n")
    fields = defaultdict(list)
    for key, _, value in (line.partition(b" ") for line in headers.split(b"\n")):
        fields[key].append(value)
    names = b"tree", b"author", b"committer", b"encoding"
    tree, author, committer, encoding = (next(iter(fields[name]), b"") for name in names)
    parents = list(map(os.fsdecode, fields[b"parent"]))
    return RawCommit(os.fsdecode(tree), parents, author, committer, encoding, message)


def parse_tree(content: bytes, id_length: int) -> dict[bytes, TreeEntry]:
    """A tree's entries by name, as far as they are well formed."""
    entry = re.compile(rb"([0-7]{1,7}) ([^\0]*)\0(.{%d})" % (id_length // 2), re.DOTALL)
    entries, position = {}, 0
    while match := entry.match(content, position):
        entries[match[2]], position = TreeEntry(int(match[1], 8), match[3].hex().encode()), match.end()
    return entries


@contextmanager
def time_limit(seconds: float, give_up: Callable[[], object]) -> Iterator[Callable[[], bool]]:
    """Calls `give_up` in another thread if the block takes too long. Yields a test of whether it has."""
    deadline = time.monotonic() + seconds
    timer = threading.Timer(seconds, give_up)
    timer.start()
    try:
        yield lambda: time.monotonic() >= deadline
    finally:
        timer.cancel()
        timer.join()


@contextmanager
def temporary_store(under: Path, id_length: int, borrowing: Iterable[Path] = ()) -> Iterator["ObjectStore"]:
    """Yields an empty store in the folder `under`, which can also read the given folders of objects."""
    with scratch_folder(under) as folder, closing(ObjectStore(Path(folder), id_length, borrowing)) as store:
        yield store


class ObjectStore(ObjectReader):
    """A temporary bare repository for untrusted objects.

    It has no refs, hooks or settings but Farhand's, and git allocates no more than one object's limit.
    """

    def __init__(self, folder: Path, id_length: int, borrowing: Iterable[Path]) -> None:
        super().__init__(Git.sealed(folder, GIT_ALLOC_LIMIT=str(MAX_OBJECT_BYTES + (1 << 20))))
        self.folder = folder
        self.objects = folder / "objects"
        self.packs = self.objects / "pack"
        self.id_length = id_length
        initialise(folder, format_config(id_length) + "[core]\n    bare = true\n    compression = 1\n")
        alternates = (quote(os.fsencode(path)) for path in borrowing if path.is_dir())
        (self.objects / "info/alternates").write_bytes(lines(alternates))

    def add(self, version: Version | None) -> TreeEntry | None:
        """Writes a file as a blob, and returns its entry. None stands for no file."""
        return TreeEntry(version.mode, self.write("blob", version.content).encode()) if version else None

    def commit(self, name: str) -> RawCommit:
        """Reads and parses a commit."""
        return parse_commit(self.read(name))

    def id_of(self, kind: str, content: bytes) -> str:
        """The id that an object would have here."""
        return object_id(kind, content, self.id_length)

    def write(self, kind: str, content: bytes) -> str:
        """Writes a loose object, and returns its id."""
        name = self.id_of(kind, content)
        if not (path := self.objects / name[:2] / name[2:]).exists():
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(zlib.compress(b"%s %d\0%s" % (kind.encode(), len(content), content), 1))
        return name

    def tree_of(self, commit: str | None) -> str:
        """A commit's tree, or the empty one for no commit."""
        return self.commit(commit).tree if commit else self.write("tree", b"")

    def entry(self, tree: str, path: bytes) -> TreeEntry | None:
        """What a tree has at a path. The empty path gives the tree itself."""
        found: TreeEntry | None = TreeEntry(TREE, tree.encode())
        for name in filter(None, path.split(b"/")):
            if found is None or found.mode != TREE:
                return None
            found = parse_tree(self.read(found.blob), self.id_length).get(name)
        return found

    def files(self, tree: str) -> dict[bytes, TreeEntry]:
        """All that a tree holds but its folders, by path."""
        listing = (line.partition(b"\t") for line in self._list("ls-tree", "-r", "-z", tree))
        return {path: TreeEntry(int(about[:6], 8), about.split()[2]) for about, _, path in listing}

    def changes(self, old: str, new: str) -> list[TreeChange]:
        """The files that differ between two trees."""
        fields = self._list("diff-tree", "-r", "-z", "--no-renames", old, new)
        return list(map(TreeChange.parse, fields[::2], fields[1::2]))

    def edit(self, tree: str | None, changes: Entries) -> str:
        """Makes a tree with these entries, and without the paths that map to None."""
        entries = parse_tree(self.read(tree), self.id_length) if tree else {}
        inside: dict[bytes, dict[bytes, TreeEntry | None]] = defaultdict(dict)
        for path, entry in changes.items():
            name, _, rest = path.partition(b"/")
            if rest:
                inside[name][rest] = entry
            elif entry:
                entries[name] = entry
            else:
                entries.pop(name, None)
        empty = self.id_of("tree", b"")
        for name, inner in inside.items():
            before = entries.get(name)
            folder = before.blob.decode() if before and before.mode == TREE else None
            if folder or any(inner.values()):
                entries[name] = TreeEntry(TREE, self.edit(folder, inner).encode())
        order = sorted(entries.items(), key=lambda item: item[0] + b"/" * (item[1].mode == TREE))
        kept = ((mode, name, blob.decode()) for name, (mode, blob) in order if blob.decode() != empty)
        return self.write("tree", b"".join(b"%o %s\0%s" % (m, n, bytes.fromhex(b)) for m, n, b in kept))

    def _list(self, *arguments: str) -> list[bytes]:
        """Runs a command that expands trees. A few small ones can stand for billions of files."""
        with self.git.start(*arguments, stderr=subprocess.DEVNULL) as process:
            assert process.stdout
            with time_limit(_MAX_LISTING_SECONDS, process.kill):
                output = process.stdout.read(_MAX_LISTING_BYTES)
            if len(output) == _MAX_LISTING_BYTES:
                process.kill()
        if process.returncode:
            raise GitError(f"The git tree {arguments[-1]} is incomplete, or has too many files.")
        return records(output)
