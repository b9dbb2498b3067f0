"""Checks objects that came from a sandbox, and packs those that are new, sound and complete."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path

from harness.text import one_line
from harness.workspace.commits import control, object_store
from harness.workspace.commits.object_store import MAX_OBJECT_BYTES, ObjectStore, temporary_store, time_limit
from harness.workspace.commits.state import CommitNote
from harness.workspace.errors import GitError
from harness.workspace.git import lines
from harness.workspace.select import rules
from harness.workspace.store.objects import GITLINK, Header

MAX_OBJECTS = 200_000
MAX_BYTES = 2 << 30
"""Of the new objects at one checkpoint, unpacked."""
MAX_STRUCTURE_BYTES = 16 << 20
"""Of one commit, tree or tag."""
MAX_SECONDS = 120
_MAX_TREE_ENTRIES = 10_000_000
_MAX_ROUNDS = 20
# Git finds fault with a `.gitmodules` that it cannot see, and this check sees only the new objects.
_FSCK_ERROR = re.compile(rb"^error in \w+ ([0-9a-f]+): (?!git(?:modules|attributes)(?:Missing|Blob))", re.M)

Roots = Mapping[str, set[str]]
"""The objects that each changed ref, stash or index needs, by its name."""


class Quarantine:
    """Follows the links from some objects, as far as those that the host or the image already has."""

    def __init__(
        self, store: ObjectStore, known: Callable[[Collection[str]], set[str]], shallow: set[str]
    ) -> None:
        """`known` picks the ids that need no storing. The parents of `shallow` commits may be absent."""
        self.store = store
        self._known = known
        self._shallow = shallow
        self._clear()

    def _clear(self) -> None:
        self._links: dict[str, list[str]] = {}
        self._trees: dict[str, None] = {}
        self._bad: set[str] = set()
        self._room = MAX_BYTES
        self._optional: set[str] = set()
        self.missing: set[str] = set()
        self.missing_history: set[str] = set()
        """Those of the missing objects that not even a partial clone may lack."""
        self.commits: dict[str, CommitNote] = {}
        self.tags: dict[str, str] = {}

    def walk(self, tips: Collection[str], blobs: Collection[str]) -> None:
        """Reads all that is new and that these lead to. It can be repeated once more objects are here."""
        self._clear()
        self.store.close()
        with time_limit(MAX_SECONDS, self.store.interrupt) as is_late:
            seen, history = set[str](), set(tips)
            # History first: if the room runs out, it is the index that goes without.
            for level in (set(tips), set(blobs)):
                while level := level - seen:
                    seen |= level
                    level -= self._known(level)
                    headers = {} if is_late() else self.store.headers(level)
                    self.missing |= level - headers.keys()
                    for name, header in sorted(headers.items(), key=lambda item: item[1].size):
                        if is_late() or not self._visit(name, header, history):
                            self._bad.add(name)
                    level = {link for name in headers for link in self._links.get(name, ())}
        self.missing_history = self.missing & history - self._optional
        counts: dict[str, float] = {}
        self._bad |= {tree for tree in self._trees if self._count_entries(tree, counts) > _MAX_TREE_ENTRIES}

    def pack(self, roots: Roots, *, is_partial: bool) -> tuple[Path | None, set[str]]:
        """Packs what the sound `roots` need. Returns the pack's path with no suffix, and the other roots."""
        bad = self._bad | (self.missing_history if is_partial else self.missing - self._optional)
        linked_from = defaultdict(list)
        for name, links in self._links.items():
            for link in links:
                linked_from[link].append(name)
        for _ in range(_MAX_ROUNDS):
            spoilt = _reach(bad, linked_from)
            refused = {name for name, ids in roots.items() if not spoilt.isdisjoint(ids)}
            starts = (each for name in roots.keys() - refused for each in roots[name])
            wanted = _reach(starts, self._links) & self._links.keys()
            pack, faulty = self._pack_checked(wanted) if wanted else (None, set())
            if not faulty:
                self.commits = {name: note for name, note in self.commits.items() if name in wanted}
                self.tags = {name: target for name, target in self.tags.items() if name in wanted}
                return pack, refused
            bad |= faulty
        self.commits, self.tags = {}, {}
        return None, {name for name, ids in roots.items() if not (bad | self._links.keys()).isdisjoint(ids)}

    def _visit(self, name: str, header: Header, history: set[str]) -> bool:
        """Notes an object's links, and returns whether it is readable and within the limits."""
        limit = MAX_OBJECT_BYTES if header.kind == "blob" else MAX_STRUCTURE_BYTES
        if header.size > min(limit, self._room) or len(self._links) >= MAX_OBJECTS:
            return False
        self._room -= header.size
        try:
            content = b"" if header.kind == "blob" else self.store.read(name)
        except GitError:
            return False
        links = []
        if header.kind == "tree":
            found = object_store.parse_tree(content, self.store.id_length).values()
            links = [entry.blob.decode() for entry in found if entry.mode != GITLINK]
        elif header.kind == "tag":
            target = os.fsdecode(content.partition(b"\n")[0].removeprefix(b"object "))
            links = [self.tags.setdefault(name, target)]
            history.update(links)
        elif header.kind == "commit":
            commit = object_store.parse_commit(content)
            links = [commit.tree, *commit.parents]
            (self._optional if name in self._shallow else history).update(commit.parents)
            subject = commit.message.lstrip()[:1000].partition(b"\n")[0].decode(errors="replace")
            time = re.search(rb"> (\d{1,18}) ", commit.committer)
            self.commits[name] = CommitNote(commit.parents, one_line(subject), int(time[1]) if time else 0)
        if not all(control.is_id(link) and len(link) == self.store.id_length for link in links):
            return False
        self._links[name] = links
        if header.kind == "tree":
            self._trees[name] = None
        return True

    def _count_entries(self, tree: str, counts: dict[str, float], depth: int = 0) -> float:
        """How many files and folders a checkout of a tree would make, counting only what is new."""
        if tree in self._trees and tree not in counts:
            counts[tree] = math.inf  # Stays so if it is too deep, or holds itself.
            if depth < rules.MAX_DEPTH:
                inner = [self._count_entries(each, counts, depth + 1) for each in self._links[tree]]
                counts[tree] = 1 + sum(inner)
        return counts.get(tree, 1)

    def _pack_checked(self, wanted: set[str]) -> tuple[Path | None, set[str]]:
        """Packs objects, and has git work out their ids anew and check their form. Also gives the faulty."""
        with temporary_store(into := self.store.folder, self.store.id_length) as clean:
            options = ("--quiet", "--delta-base-offset", "--window=0", str(self.store.folder / "draft"))
            status, digest, complaint = self.store.git.attempt("pack-objects", *options, stdin=lines(wanted))
            base = clean.packs / f"agent-{digest.decode().strip()}"
            if not status:
                (self.store.folder / f"draft-{digest.decode().strip()}.pack").replace(f"{base}.pack")
                status, _, complaint = clean.git.attempt("index-pack", f"{base}.pack")
            if status:
                text = complaint.decode(errors="replace").replace("/", "")
                return None, wanted.intersection(re.findall(r"[0-9a-f]{40,64}", text)) or wanted
            report = clean.git.attempt("fsck", "--strict", "--no-dangling", "--no-progress")[2]
            faulty = {name.decode() for name in _FSCK_ERROR.findall(report)} & wanted
            faulty |= {name.decode() for name in re.findall(rb"error: ([0-9a-f]+): object could", report)}
            faulty |= wanted - clean.headers(wanted).keys()
            for suffix in (".pack", ".idx"):
                base.with_suffix(suffix).replace(into / (base.name + suffix))
            return into / base.name, faulty


def _reach(starts: Iterable[str], links: Mapping[str, list[str]]) -> set[str]:
    reached = level = set(starts)
    while level := {link for name in level for link in links.get(name, ())} - reached:
        reached |= level
    return reached
