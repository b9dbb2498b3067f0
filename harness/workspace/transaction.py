"""Writes edits into the user's folder: all of them, or none.

New versions are first written to a staging folder, so a conflict or a full disk is met before anything
has changed. They then move into place by renames, each with a step that undoes it. If the process is
killed among those, every file is whole, in its old or its new version, and applying again finishes.
"""

import errno
import os
import shutil
import stat
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack, suppress

from harness.workspace import rules
from harness.workspace.merge import Edit, Version, files_under
from harness.workspace.repository import EXECUTABLE, FILE, LINK, mode_of

_STAGING = b".farhand-apply-"


def write_all(root: bytes, edits: Iterable[Edit]) -> list[bytes]:
    """Returns the paths that changed. The caller holds the folder's lock."""
    for name in os.listdir(root):
        if name.startswith(_STAGING):
            shutil.rmtree(root + b"/" + name, ignore_errors=True)
    staging = tempfile.mkdtemp(prefix=_STAGING, dir=root)
    drafts: dict[bytes, tuple[bytes, bool]] = {}
    deletions: list[bytes] = []
    try:
        # If a kill leaves the folder behind, neither git nor the next session takes it for the project's.
        _draft(staging + b"/.gitignore", Version(FILE, b"*\n"), None)
        for path, version, is_new in edits:
            if version is None:
                deletions.append(path)
            else:
                draft = b"%s/new-%d" % (staging, len(drafts))
                _draft(draft, version, None if is_new else root + b"/" + path)
                drafts[path] = (draft, is_new)
        with ExitStack() as undo:
            for number, path in enumerate(deletions):
                _move(root + b"/" + path, b"%s/deleted-%d" % (staging, number), undo)
            for path, (draft, is_new) in drafts.items():
                _place(root, path, draft, is_new, undo)
            undo.pop_all()
    finally:
        shutil.rmtree(staging)
    for folder in sorted(rules.folders_of(deletions), reverse=True):
        if _is_plain_folder(root, folder):
            with suppress(OSError):
                os.rmdir(root + b"/" + folder)
    return sorted([*deletions, *drafts])


def _draft(draft: bytes, version: Version, target: bytes | None) -> None:
    if version.mode == LINK:
        os.symlink(version.content, draft)
        return
    permissions = 0o777 if version.mode == EXECUTABLE else 0o666
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, permissions), "wb") as file:
        file.write(version.content)
    if target and stat.S_ISREG((old := os.lstat(target)).st_mode):
        # Git knows only the run bit. A private file stays private, and its owner's.
        permissions = old.st_mode & 0o777
        if mode_of(old.st_mode) != version.mode:
            run_bits = (permissions & 0o444) >> 2 if version.mode == EXECUTABLE else 0
            permissions = permissions & 0o666 | run_bits
        os.chmod(draft, permissions)
        with suppress(PermissionError):
            os.chown(draft, old.st_uid, old.st_gid)


def _place(root: bytes, path: bytes, draft: bytes, is_new: bool, undo: ExitStack) -> None:
    for parent in rules.parents(path):
        folder = root + b"/" + parent
        # Where case is ignored, a link made a moment ago can turn out to be this parent: mkdir then fails.
        if os.path.islink(folder) or not os.path.isdir(folder):
            os.mkdir(folder)
            undo.callback(os.rmdir, folder)
    target, backup = root + b"/" + path, draft + b"-old"
    if not is_new:
        try:
            os.link(target, backup, follow_symlinks=False)
        except OSError:
            shutil.copy2(os.fsdecode(target), os.fsdecode(backup), follow_symlinks=False)
        os.replace(draft, target)
        undo.callback(os.replace, backup, target)
        return
    if os.path.isdir(target) and not os.path.islink(target) and not any(files_under(root, path)):
        _move(target, backup, undo)
    if os.path.lexists(target):  # Made meanwhile, or under a name that differs only in case.
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), os.fsdecode(path))
    _move(draft, target, undo)


def _move(source: bytes, destination: bytes, undo: ExitStack) -> None:
    os.rename(source, destination)
    undo.callback(os.rename, destination, source)


def _is_plain_folder(root: bytes, folder: bytes) -> bool:
    return not any(os.path.islink(root + b"/" + step) for step in (*rules.parents(folder), folder))
