"""Fetches from a sandbox the git objects that a repository's new refs and index need, and no more."""

import bisect
import struct
from collections.abc import Collection
from pathlib import Path

from harness.concurrency import in_thread
from harness.workspace.commits.git_dir import SandboxGitDir
from harness.workspace.commits.object_store import ObjectStore
from harness.workspace.commits.origin import Origin
from harness.workspace.commits.quarantine import MAX_BYTES, Quarantine
from harness.workspace.git import lines
from harness.workspace.store.layout import read_file
from harness.workspace.store.signatures import Signature

_SMALL_BYTES = 256 << 10
"""A new loose object of this size is fetched before anything is known to need it."""


class ObjectFetcher:
    """Copies one repository's new objects into a quarantine, for one snapshot."""

    def __init__(
        self, remote: SandboxGitDir, origin: Origin, stored: ObjectStore, in_image: set[str]
    ) -> None:
        """`stored` has what the host holds already. `in_image` gains the ids found to be an image's."""
        self._remote = remote
        self._origin = origin
        self._stored = stored
        self._in_image = in_image
        self._room = 2 * MAX_BYTES
        self._waiting: dict[str, Signature] = {}
        self.listing: dict[str, Signature] = {}

    def known(self, ids: Collection[str]) -> set[str]:
        """Those of these objects that a new sandbox would have."""
        images = self._in_image.intersection(ids)
        implied = self._stored.id_of("tree", b"")  # Git can always read it, but `fsck` wants it stored.
        return images | self._stored.headers(set(ids) - images - {implied}).keys()

    @property
    def is_partial(self) -> bool:
        """Whether it is a partial clone, which lacks old trees and files."""
        return any(name.endswith(".promisor") for name in (self._origin.object_files or self.listing))

    async def gather(self, quarantine: Quarantine, tips: Collection[str], blobs: Collection[str]) -> None:
        """Fills the quarantine until its walk misses nothing that the sandbox has."""
        self.listing = await self._remote.list_objects()
        loose = {name.replace("/", ""): name for name in self.listing if not name.startswith("pack/")}
        known = await in_thread(self.known, loose)
        exported = self._origin.object_files if self._origin.is_exported else set()
        needless = {loose[name] for name in known} | exported
        self._waiting = {name: each for name, each in self.listing.items() if name not in needless}
        objects = quarantine.store.objects
        await self._fetch([name for name in loose.values() if self.listing[name][1] <= _SMALL_BYTES], objects)
        while True:
            await in_thread(quarantine.walk, tips, blobs)
            large = [loose[name] for name in quarantine.missing if name in loose]
            packed = quarantine.missing - loose.keys()
            if await self._fetch(large, objects):
                continue
            if not packed or not await self._search_packs(packed, quarantine):
                return

    async def _search_packs(self, missing: set[str], quarantine: Quarantine) -> bool:
        """Reads the packs' indexes, and fetches a pack only if it is new and has a missing object."""
        store = quarantine.store
        indexes = [name for name in self.listing if name.endswith(".idx")]
        await self._fetch(indexes, store.objects)
        holdings = {name: await in_thread(_listed, store.objects / name, missing) for name in indexes}
        images = {each for name in holdings.keys() & self._origin.object_files for each in holdings[name]}
        self._in_image |= images
        packs = [name.removesuffix("idx") + "pack" for name, ids in holdings.items() if ids - images]
        if not await self._fetch(packs, store.objects):
            return bool(images)
        if self._origin.is_images and not self._origin.object_files <= self.listing.keys():
            # After `git gc` one pack has both the agent's objects and the image's.
            tips = lines(each for each in self._origin.tips if len(each) == store.id_length)
            options = ("--objects", "--no-object-names", "--ignore-missing", "--missing=allow-any", "--stdin")
            listed = await in_thread(lambda: store.git.attempt("rev-list", *options, stdin=tips)[1])
            self._in_image.update(listed.decode().split())
        return True

    async def _fetch(self, names: Collection[str], into: Path) -> bool:
        """Fetches those of these files that are still waiting and fit, small ones first."""
        sizes = {name: self._waiting.pop(name)[1] for name in names if name in self._waiting}
        chosen = []
        for name in sorted(sizes, key=sizes.__getitem__):
            if sizes[name] <= min(self._room, MAX_BYTES):
                self._room -= sizes[name]
                chosen.append(name)
        await self._remote.fetch_objects(chosen, into, 3 * MAX_BYTES)
        return bool(chosen)


def _listed(path: Path, ids: set[str]) -> set[str]:
    """Those of these objects that a pack's index lists.

    An index of version 2 has 1,032 bytes that end with the number of ids, and then the ids in order.
    """
    if len(index := read_file(path)) < 1032 or not index.startswith(b"\xfftOc"):
        return set()
    (count,) = struct.unpack_from(">I", index, 1028)

    def holds(wanted: bytes) -> bool:
        def at(position: int) -> bytes:
            return index[1032 + position * len(wanted) : 1032 + (position + 1) * len(wanted)]

        return at(bisect.bisect_left(range(count), wanted, key=at)) == wanted

    return {name for name in ids if holds(bytes.fromhex(name))}
