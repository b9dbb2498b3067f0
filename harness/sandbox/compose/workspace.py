"""Makes a workspace stand in for the project in a Compose file's binds, so that a group has one copy of it.

Each bound directory is a volume. One that is part of the workspace is also mounted at its place in every
other that holds it, and in the main service's workspace. Filling that workspace then fills them all, and a
write through any of them is a write to the workspace.
"""

import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath as PurePath

from harness.errors import advice
from harness.sandbox.compose.source import ComposeError, SharedWorkspace
from harness.sandbox.groups.description import FileCopy, Group, GroupVolume, ImageBuild, Service, VolumeUse

logger = logging.getLogger(__name__)

_VOLUME = "farhand.workspace"


def share_workspace(group: Group, workspace: SharedWorkspace) -> Group:
    """Return the group with the workspace's volumes wherever they show, and its excluded paths nowhere.

    Raises:
        ComposeError: A mount is in the workspace's way, or the file names a path that is excluded.
    """
    volumes, services = dict(group.volumes), dict(group.services)
    services[group.main] = _without_tmpfs(services[group.main], workspace)
    if workspace.source:
        bound = {volume.copy_of for volume in volumes.values() if volume.copy_of}
        bound |= {os.path.realpath(mount.source) for each in services.values() for mount in each.spec.mounts}
        if workspace.source not in bound and any(map(PurePath(workspace.source).is_relative_to, bound)):
            volumes[_VOLUME] = GroupVolume(copy_of=workspace.source)
        services = {
            name: _shared(service, volumes, workspace, is_main=name == group.main)
            for name, service in services.items()
        }
    _refuse_overlap(services[group.main], volumes, PurePath(workspace.target))
    return group.model_copy(update={"services": services, "volumes": volumes})


def _without_tmpfs(main: Service, workspace: SharedWorkspace) -> Service:
    """Take away each tmpfs that would hold files of the workspace. A stop would lose them, as if deleted."""
    target = PurePath(workspace.target)
    is_covered = any(use.target == workspace.target for use in main.volumes)

    def holds_files(place: str) -> bool:
        if target in PurePath(place).parents:
            return os.path.relpath(place, target) in workspace.paths
        return target.is_relative_to(place) and not is_covered

    tmpfs = {place: options for place, options in main.spec.container.tmpfs.items() if not holds_files(place)}
    return main.model_copy(update={"spec": main.spec.with_container(tmpfs=tmpfs)})


def _refuse_overlap(main: Service, volumes: dict[str, GroupVolume], target: PurePath) -> None:
    """A checkpoint is restored by overwriting and removing files, so none of them may be the host's."""
    hosts = [mount.target for mount in main.spec.mounts]
    hosts += (use.target for use in main.volumes if volumes[use.volume].external)
    is_covered = any(use.target == str(target) for use in main.volumes)
    for place in hosts:
        if PurePath(place).is_relative_to(target) or (target.is_relative_to(place) and not is_covered):
            raise ComposeError(
                f"The host's files at {place} overlap the workspace at {target}, and could be overwritten. "
                "Mount them elsewhere."
            )


def _shared(
    service: Service, volumes: dict[str, GroupVolume], workspace: SharedWorkspace, *, is_main: bool
) -> Service:
    parts = {v.copy_of: name for name, v in volumes.items() if v.copy_of and workspace.fills(v.copy_of)}
    uses = {use.target: use for use in service.volumes}
    views = [(source, use) for use in service.volumes if (source := volumes[use.volume].copy_of)]
    views += (
        (os.path.realpath(mount.source), VolumeUse(volume="", target=mount.target, read_only=mount.read_only))
        for mount in service.spec.mounts
    )
    if is_main:
        assert workspace.source
        # If no service binds the whole workspace, it needs no volume, and lies over the image's files.
        whole = VolumeUse(volume=parts.get(workspace.source, ""), target=workspace.target, seeded=False)
        there = uses.get(whole.target, whole).volume
        if there != whole.volume and (whole.volume or volumes[there].copy_of):
            option = advice("workdir", "workdir")
            raise ComposeError(f"Another volume is at {whole.target}. Move the workspace with {option}.")
        if whole.volume:
            uses[whole.target] = whole
        views.append((workspace.source, whole))
    for source, view in views:
        for part in _below(source, parts):
            target, volume = f"{view.target}/{part}", parts[os.path.join(source, part)]
            inner = VolumeUse(volume=volume, target=target, read_only=view.read_only, seeded=False)
            if not _is_copy_point(view) and target not in (mount.target for mount in service.spec.mounts):
                uses.setdefault(inner.target, inner)
    for target, use in uses.items():
        # Nothing can be mounted in a read-only volume, and the workspace is there to be changed.
        is_workspace = is_main and PurePath(target).is_relative_to(workspace.target)
        if volumes[use.volume].copy_of and (is_workspace or any(_below(target, uses))):
            uses[target] = use.model_copy(update={"read_only": False})

    def is_there(copy: FileCopy) -> bool:
        """Whether the workspace has put its own version of a bound file at that very place."""
        source = copy.source
        if source is None or not workspace.fills(source):
            return False
        return any(
            f"{view.target}/{part}" == copy.target for top, view in views for part in _below(top, [source])
        )

    copies = [_copy_without_hidden(copy, workspace) for copy in service.copies if not is_there(copy)]
    for path in _below(workspace.target, (copy.target for copy in copies)) if is_main else ():
        if path in workspace.paths:
            logger.warning("The Compose file puts another file over %r. An edit of it will carry that.", path)
    changes = {
        "volumes": tuple(uses.values()),
        "has_workspace": any(use.volume in parts.values() for use in uses.values()),
        "copies": tuple(copies),
        "build": service.build and _build_without_hidden(service.build, workspace),
    }
    return service.model_copy(update=changes)


def _is_copy_point(use: VolumeUse) -> bool:
    return use.target.endswith(f"/copies/{use.volume}")


def _copy_without_hidden(copy: FileCopy, workspace: SharedWorkspace) -> FileCopy:
    if copy.source is None:
        return copy
    assert workspace.source
    covered = _below(copy.source, [workspace.source])
    return copy.model_copy(update={"exclude": (*copy.exclude, *covered, *_hidden_in(copy.source, workspace))})


def _build_without_hidden(build: ImageBuild, workspace: SharedWorkspace) -> ImageBuild:
    for context in filter(os.path.isabs, build.contexts.values()):
        if hidden := _hidden_in(context, workspace):
            raise ComposeError(f"The build context {context} holds the excluded {hidden[0]}.")
    return build.model_copy(update={"exclude": (*build.exclude, *_hidden_in(build.context, workspace))})


def _hidden_in(path: str, workspace: SharedWorkspace) -> list[str]:
    """The excluded paths below one of the host's. Raises ComposeError if it is excluded itself."""
    path = os.path.realpath(path)
    if any(PurePath(path).is_relative_to(hidden) for hidden in workspace.exclude):
        raise ComposeError(f"The Compose file uses {path}, which is excluded from the workspace.")
    return list(_below(path, workspace.exclude))


def _below(folder: str, paths: Iterable[str]) -> Iterator[str]:
    """Those paths that lie below a folder, relative to it."""
    return (os.path.relpath(path, folder) for path in paths if PurePath(folder) in PurePath(path).parents)
