"""Records what a sandbox's repository was before the agent began. Only the difference from it is stored."""

import os
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

from harness.workspace.commits import control
from harness.workspace.commits.control import Control
from harness.workspace.store.layout import Layout, read_file

EXPORT_ID = "info/farhand"
"""Tells an exported `.git` from an image's own, and from each other."""
REAL_HEAD = "info/farhand-head"
"""In the export of a subfolder: the commit that the user's repository had checked out."""
FILTERED = "info/farhand-filtered"
"""In an export: the index entries of the files that a filter, such as LFS, stores in another form."""
_IMAGE_OBJECTS = "image-objects"


def origin_keys(layout: Layout) -> list[str]:
    """The `.git` folders that the workdir had before the agent began."""
    folders = (path for path, _, _ in os.walk(layout.image_origins) if path.endswith("/.git"))
    images = (os.path.relpath(path, layout.image_origins) for path in folders)
    return [*layout.manifest.git_folders, *images]


def record_image_origin(folder: Path, files: Mapping[str, bytes], objects: list[str]) -> None:
    """`objects` are the names of the files in the repository's `objects` folder."""
    indexes = {name: content for name, content in files.items() if control.is_index_file(name)}
    listing = {_IMAGE_OBJECTS: "\n".join(objects).encode()}
    write_files(folder, control.render(control.parse(files)) | indexes | listing)


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """Writes control files. Of two symbolic refs that cannot both be files, the first stays."""
    for name, content in files.items():
        try:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        except OSError:
            if not content.startswith(control.SYMBOLIC.encode()) or name == "HEAD":
                raise


class Origin:
    """A repository as it began: an export of the user's, one from the image, or nothing at all."""

    def __init__(self, layout: Layout, key: str | None) -> None:
        """`key` is the path of the `.git` folder from the workdir. It is None for a new repository."""
        self.key = key
        self.is_exported = key is not None and (layout.overlay / key / EXPORT_ID).exists()
        self.is_images = key is not None and not self.is_exported
        self.folder = (layout.overlay if self.is_exported else layout.image_origins) / (key or ".git/none")
        self.objects = [self.folder / "objects"] if self.is_exported else []
        """Where the host has its objects. Those of an image are only in the sandbox."""

    def read(self, name: str) -> bytes:
        """The content of a file in its `.git`. A missing one is empty."""
        return read_file(self.folder / name)

    @cached_property
    def names(self) -> list[str]:
        """Its control files."""
        found = (os.path.join(parent, name) for parent, _, names in os.walk(self.folder) for name in names)
        return list(filter(control.is_control_file, (os.path.relpath(path, self.folder) for path in found)))

    @cached_property
    def control(self) -> Control:
        """Its HEAD, refs and stashes."""
        names = (name for name in self.names if not control.is_index_file(name))
        return control.parse({name: self.read(name) for name in names})

    @property
    def index_files(self) -> dict[str, bytes]:
        """The content of its index, by file name."""
        return {name: self.read(name) for name in self.names if control.is_index_file(name)}

    @cached_property
    def object_files(self) -> set[str]:
        """The files in its `objects` folder."""
        if self.is_exported:
            return {f"pack/{name}" for name in os.listdir(self.folder / "objects/pack")}
        return set(self.read(_IMAGE_OBJECTS).decode().split())

    @cached_property
    def tips(self) -> set[str]:
        """The objects that its head, refs and stashes name."""
        named = [self.control.head, *self.control.refs.values(), *map(control.stash_id, self.control.stashes)]
        return set(filter(control.is_id, named))
