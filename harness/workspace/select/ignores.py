"""Judges which of the files that appear in a sandbox are work, and which are by-products."""

import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Collection, Container, Iterator, Mapping, Set
from pathlib import Path

from harness.workspace.git import Git, records
from harness.workspace.select import rules
from harness.workspace.store.details import LeftBehindReason
from harness.workspace.store.layout import Layout, Manifest
from harness.workspace.store.repository import share

MAX_RULE_BYTES = 1 << 20


def find_generated(
    paths: Collection[bytes], listing: Container[bytes], tracked_folders: Set[bytes]
) -> tuple[dict[bytes, LeftBehindReason], dict[bytes, LeftBehindReason]]:
    """Returns the paths that are caches or dependencies, and the outermost folders that make them so.

    A folder is known by its name, or by a marker in it. One with baseline files is the project's own.
    """

    def kind(path: bytes) -> LeftBehindReason | None:
        name = os.path.basename(path)
        if path in tracked_folders:
            return None
        if rules.is_cache(name):
            return "cache"
        is_marked = any(path + b"/" + marker in listing for marker in rules.MARKERS)
        return "dependencies" if is_marked or name in rules.DEPENDENCY_NAMES else None

    folders = {folder: found for folder in rules.folders_of(paths) if (found := kind(folder))}
    folders = {
        folder: found for folder, found in folders.items() if folders.keys().isdisjoint(rules.parents(folder))
    }
    generated = {}
    for path in paths:
        if found := next(
            (folders[parent] for parent in rules.parents(path) if parent in folders), kind(path)
        ):
            generated[path] = found
    return generated, folders


def rule_files(paths: Collection[bytes]) -> set[bytes]:
    """Where the `.gitignore` files that bear on these paths would be."""
    return {b".gitignore", *(folder + b"/.gitignore" for folder in rules.folders_of(paths))}


def find_ignored(
    layout: Layout,
    manifest: Manifest,
    gitignores: Mapping[bytes, bytes],
    paths: Collection[bytes],
    tracked_folders: set[bytes],
) -> tuple[set[bytes], set[bytes]]:
    """Returns the ignored paths, and those of their folders that hold only ignored files.

    `gitignores` maps each of the sandbox's ignore files to a copy of it on the host.
    """
    # A repository's rules stop at each submodule.
    nested = [os.fsencode(name).removesuffix(b".git") for name in manifest.git_folders]
    probes = defaultdict(list)
    for probe in (*paths, *(folder + b"/" for folder in rules.folders_of(paths) - tracked_folders)):
        base = max((base for base in nested if probe.startswith(base)), key=len, default=b"")
        probes[base].append(probe)
    with tempfile.TemporaryDirectory() as scratch:
        tree = Path(scratch, "tree")
        share(layout.ignores, tree)
        for path, copy in gitignores.items():
            if not os.path.islink(copy):
                target = tree / manifest.ignore_prefix / os.fsdecode(path)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(os.fsdecode(copy), target)
        ignored: set[bytes] = set()
        for base, group in probes.items():
            top = tree / manifest.ignore_prefix / os.fsdecode(base) if base else tree
            top.mkdir(parents=True, exist_ok=True)
            outside = layout.overlay / os.fsdecode(base) / ".git/info/exclude" if base else layout.excludes
            git = Git.sealed(layout.repository.folder, top).configured(f"core.excludesFile={outside}")
            start = b"" if base else os.fsencode(manifest.ignore_prefix)
            asked = {b"./" + start + probe.removeprefix(base): probe for probe in group}
            ignored.update(asked[name] for name in _check(git, asked))
    return ignored.intersection(paths), {name[:-1] for name in ignored if name.endswith(b"/")}


def _check(git: Git, names: Collection[bytes]) -> Iterator[bytes]:
    """Each name starts with "./", lest a colon be read as an option, and a folder's ends with a slash."""
    question = b"".join(name + b"\0" for name in names)
    fields = records(
        git("check-ignore", "--no-index", "--verbose", "--stdin", "-z", stdin=question, ok=(0, 1))
    )
    for pattern, name in zip(fields[2::4], fields[3::4], strict=True):
        # "build/*" matches "build/", yet allows exceptions inside it.
        if not pattern.startswith(b"!") and not (name.endswith(b"/") and pattern.rstrip(b"/").endswith(b"*")):
            yield name
