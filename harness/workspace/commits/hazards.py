"""Finds changed files that the sandbox's git has made wrong, and that cannot be put right."""

import os
import re

from harness.workspace.commits import partial
from harness.workspace.commits.objects import temporary_store
from harness.workspace.commits.origin import Origin
from harness.workspace.commits.state import State, folder_of
from harness.workspace.git import Git, records
from harness.workspace.store.layout import Layout
from harness.workspace.store.repository import Change

_MOVED = "the agent moved the repository {!r}, which only `git mv` in your folder, or a branch, can do"
_MISSING = "the agent checked out a version that your partial clone has not fetched"
_FILTERED = "the sandbox has only git's stored form of it, such as an LFS pointer, and not the file"
_MAX_POINTER_BYTES = 4096


def find(layout: Layout, checkpoint: str, state: State) -> dict[bytes, str]:
    """The reason for each such path of a checkpoint."""
    manifest = layout.read_manifest()
    if not manifest.baseline or not manifest.git_folders or not manifest.spec.source:
        return {}
    changes = layout.repository.changes(manifest.baseline, checkpoint)
    paths = [change.path for change in changes]
    found: dict[bytes, str] = {}
    for old, new in state.moved.items():
        folders = (folder_of(old), folder_of(new))
        moved = (p for p in paths if os.fsdecode(p).startswith(folders) or p.endswith(b".gitmodules"))
        found |= dict.fromkeys(moved, _MOVED.format(folders[0].rstrip("/")))
    if any(os.path.basename(path) == partial.NOTICE_FILE for path in paths):
        return dict.fromkeys(paths, _MISSING)
    notice = partial.notice_id()
    found |= {path: _MISSING for path, _, new in changes if new and new.blob == notice}
    for key in manifest.git_folders:
        unfiltered = _stored_forms(
            layout, checkpoint, key, os.path.join(manifest.spec.source, folder_of(key)), changes
        )
        found |= dict.fromkeys(unfiltered, _FILTERED)
    return found


def _stored_forms(
    layout: Layout, checkpoint: str, key: str, folder: str, changes: list[Change]
) -> list[bytes]:
    """The files under a filter whose content is straight from the history, or a conflict between two such."""
    start, origin, user = os.fsencode(folder_of(key)), Origin(layout, key), Git.of_user(folder)
    written = {path: new for path, _, new in changes if new and path.startswith(start)}
    settings = (
        user.attempt("config", "--get-regexp", r"^filter\..*\.(smudge|process)$")[1] if written else b""
    )
    drivers = set(re.findall(rb"(?m)^filter\.(.*)\.(?:smudge|process) (?!cat$)", settings))
    if not drivers or not origin.tips:
        return []

    def filtered(git: Git, prefix: bytes, *options: str) -> set[bytes]:
        names = b"".join(path.removeprefix(prefix) + b"\0" for path in written)
        fields = records(git.attempt("check-attr", *options, "-z", "--stdin", "filter", stdin=names)[1])
        return {
            prefix + path for path, value in zip(fields[::3], fields[2::3], strict=False) if value in drivers
        }

    with temporary_store(layout.folder, 40, [layout.repository.folder / "objects"]) as files:
        files.git("read-tree", checkpoint)  # A merge may have brought the attributes too.
        suspects = filtered(user, start) | filtered(files.git, b"", "--cached")
        moved = {old.blob for _, old, _ in changes if old}
        found = []
        with temporary_store(layout.folder, len(next(iter(origin.tips))), origin.objects) as history:
            for path in (each for each in suspects if written[each].blob not in moved):
                content = files.read(written[path].blob)
                is_conflict = len(content) < _MAX_POINTER_BYTES and re.search(rb"(?m)^<{7} ", content)
                if is_conflict or (content and history.headers([history.id_of("blob", content)])):
                    found.append(path)
    return found
