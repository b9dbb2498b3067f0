"""Judges which of the files that appear in a sandbox are work, and which are by-products."""

import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from harness.workspace import rules
from harness.workspace.git import Git, records
from harness.workspace.layout import Layout, Manifest, read_file
from harness.workspace.repository import share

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
        tree, general = Path(scratch, "tree"), Path(scratch, "general")
        general.write_bytes(_BUILT_IN + read_file(layout.excludes))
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
            git = Git.sealed(layout.repository.folder, top).configured(f"core.excludesFile={general}")
            start = b"" if base else os.fsencode(manifest.ignore_prefix)
            asked = {b"./" + start + probe.removeprefix(base): probe for probe in group}
            ignored.update(asked[name] for name in _check(git, asked))
    marked = {folder for folder, _, name in (p.rpartition(b"/") for p in paths) if name in rules.MARKERS}
    marked -= tracked_folders | {b""}
    if marked:
        ignored.update(path for path in paths if not marked.isdisjoint(rules.parents(path)))
    return ignored.intersection(paths), marked | {name[:-1] for name in ignored if name.endswith(b"/")}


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
