"""Judges which of the files that appear in a sandbox are work, and which are by-products."""

import os
import shutil
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path

from harness.workspace import rules
from harness.workspace.git import Git, records
from harness.workspace.layout import Layout, read_file

MAX_RULE_BYTES = 1 << 20

_BUILT_IN = b"".join(
    pattern + b"\n"
    for pattern in (
        *rules.DEPENDENCY_NAMES,
        *rules.CACHE_NAMES,
        *(b"*" + end for end in rules.CACHE_SUFFIXES),
    )
)


def rule_files(paths: Collection[bytes]) -> set[bytes]:
    """Where the `.gitignore` files that bear on these paths would be."""
    return {b".gitignore", *(folder + b"/.gitignore" for folder in rules.folders_of(paths))}


def find_ignored(
    layout: Layout,
    prefix: str,
    gitignores: Mapping[bytes, bytes],
    paths: Collection[bytes],
    tracked_folders: set[bytes],
) -> tuple[set[bytes], set[bytes]]:
    """Returns the ignored paths, and those of their folders that hold only ignored files.

    `gitignores` maps each of the sandbox's ignore files to a copy of it on the host.
    """
    marked = {folder for folder, _, name in (p.rpartition(b"/") for p in paths) if name in rules.MARKERS}
    marked -= tracked_folders | {b""}
    start = b"./" + os.fsencode(prefix)  # The dot keeps a leading colon from being read as an option.
    probes = [*paths, *(folder + b"/" for folder in rules.folders_of(paths))]
    with tempfile.TemporaryDirectory() as scratch:
        tree = Path(scratch, "tree")
        if layout.ignores.exists():
            shutil.copytree(layout.ignores, tree)
        for path, copy in gitignores.items():
            if not os.path.islink(copy):
                target = tree / prefix / os.fsdecode(path)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(os.fsdecode(copy), target)
        tree.mkdir(exist_ok=True)
        general = Path(scratch, "general")
        general.write_bytes(_BUILT_IN + read_file(layout.excludes))
        git = Git.sealed(layout.repository.folder, tree).configured(f"core.excludesFile={general}")
        answer = git(
            *("check-ignore", "--no-index", "--verbose", "--stdin", "-z"),
            stdin=b"".join(start + probe + b"\0" for probe in probes),
            ok=(0, 1),
        )
    fields = records(answer)
    files, folders = set(), set(marked)
    for pattern, probe in zip(fields[2::4], fields[3::4], strict=True):
        if pattern.startswith(b"!"):
            continue
        if not probe.endswith(b"/"):
            files.add(probe.removeprefix(start))
        elif not pattern.rstrip(b"/").endswith(b"*"):  # "build/*" matches "build/", yet allows exceptions.
            folders.add(probe.removeprefix(start)[:-1])
    if marked:
        files.update(path for path in paths if not marked.isdisjoint(rules.parents(path)))
    return files, folders - tracked_folders
