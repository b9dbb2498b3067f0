"""Recognises files that were moved to where they would not count as work, such as an ignored folder."""

import os
import stat
from collections import defaultdict
from collections.abc import Mapping, Set
from contextlib import suppress
from pathlib import Path

from harness.concurrency import finish_in_thread
from harness.sandbox import Sandbox
from harness.sandbox.transfer import TooLargeError
from harness.sandbox.transfer.listing import SKIPPED_FOLDER
from harness.workspace.git import records
from harness.workspace.select.selection import MAX_IGNORED_BYTES, Selection, smallest
from harness.workspace.store.compaction import scratch_folder
from harness.workspace.store.repository import Repository
from harness.workspace.store.signatures import UNSETTLED, Listing, Signature
from harness.workspace.sync.fetch import Copies
from harness.workspace.sync.scanner import ChangeScanner


async def find_moved(
    box: Sandbox, scanner: ChangeScanner, commit: str, before: Listing, selection: Selection, gone: Set[bytes]
) -> set[bytes]:
    """The files that are not work, but were moved from the work files that have `gone` since `commit`.

    `before` is the listing of that time, and `selection` is the scanner's latest. A move is known by the
    file's status; or, outside caches and dependencies, by its name or its content.
    """
    after, repository = scanner.listing, scanner.layout.repository
    since_ns = max((signature[3] for signature in before.values()), default=0)
    lost = {path: before.get(path, UNSETTLED) for path in gone}
    arrived = {path: selection.work[path] for path in selection.work.keys() - before.keys()}
    if not (lost := _still_lost(lost, _match_by_status(lost, arrived, since_ns))):
        return set()
    if sum(signature == SKIPPED_FOLDER for signature in after.values()) > len(selection.git_folders):
        with suppress(TooLargeError):
            after = await scanner.list_unskipped(box)
    others = after.keys() - selection.work.keys() - scanner.setup_files.untouched
    candidates = {path: after[path] for path in others if not stat.S_ISDIR(after[path][0])}
    matches = _match_by_status(lost, candidates, since_ns)
    lost = _still_lost(lost, matches)

    names, sizes = set(map(os.path.basename, lost)), {signature[1] for signature in lost.values()}
    ignored = (selection.left.keys() & candidates.keys()) - selection.unstorable - matches.keys()
    # A linked worktree has its own copy of every file, which was checked out and not moved.
    ignored = {path for path in ignored if not path.startswith(scanner.worktrees)}
    moved = matches.keys() | {path for path in ignored - before.keys() if os.path.basename(path) in names}
    written = {p: after[p] for p in ignored if before.get(p) != after[p] or after[p][1] in sizes}
    if lost and written:
        compared = [*smallest(arrived), *smallest(written)]
        async with scanner.fetching(box, compared) as copies:
            ordered = {path: copies[path] for path in compared if path in copies}
            renamed = await finish_in_thread(_match_by_content, repository, commit, lost.keys(), ordered)
        moved |= renamed - arrived.keys()
    return moved


def _match_by_status(gone: Listing, candidates: Listing, since_ns: int) -> dict[bytes, list[bytes]]:
    """Maps each candidate to the files that have gone and had its size and modification time, if any did.

    A file that was itself renamed has a change time of `since_ns` or later. One whose folder was renamed
    keeps its name and its change time.
    """
    carried, renamed = {}, defaultdict(list)
    for path, signature in gone.items():
        carried[os.path.basename(path), signature[1:3]] = path, signature[3]
        renamed[signature[1:3]].append(path)
    moved = {}
    for path, signature in candidates.items():
        namesake, changed_ns = carried.get((os.path.basename(path), signature[1:3]), (None, 0))
        if namesake and (signature[3] == changed_ns or signature[3] >= since_ns):
            moved[path] = [namesake]
        elif signature[3] >= since_ns and signature[1:3] in renamed:
            moved[path] = renamed[signature[1:3]]
    return moved


def _match_by_content(repository: Repository, commit: str, gone: Set[bytes], copies: Copies) -> set[bytes]:
    """The candidates that git takes for renames of files that `commit` had. `copies` says where each is.

    Of equally good candidates, it takes the first.
    """
    entries = repository.entries(commit)
    candidates = [path for path, copy in copies.items() if _is_plain_and_filled(copy)]
    with scratch_folder(repository.folder.parent) as scratch:
        old, new = Path(scratch, "old"), Path(scratch, "new")
        old.mkdir()
        new.mkdir()
        room = MAX_IGNORED_BYTES
        with repository.reading() as blobs:
            for number, path in enumerate(sorted(gone & entries.keys())):
                if room > 0:
                    room -= (old / f"gone-{number}").write_bytes(blobs.read(entries[path].blob))
        for number, path in enumerate(candidates):
            os.rename(copies[path], new / f"{number:06}")
        options = ("--no-index", "--find-renames=30%", "--diff-filter=R", "--name-only", "-z")
        renames = records(repository.git("diff", *options, str(old), str(new), ok=(0, 1)))
    return {candidates[int(os.path.basename(name))] for name in renames}


def _still_lost(lost: Listing, matches: Mapping[bytes, list[bytes]]) -> dict[bytes, Signature]:
    """Leaves out the files that have certainly been found again."""
    found = {paths[0] for paths in matches.values() if len(paths) == 1}
    return {path: signature for path, signature in lost.items() if path not in found}


def _is_plain_and_filled(copy: bytes) -> bool:
    status = os.lstat(copy)
    return stat.S_ISREG(status.st_mode) and status.st_size > 0
