"""Lays out a workspace image: conda-forge packages under /usr, and the little else that a system needs."""

import os
import shutil
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from harness.images import cache, conda, layers, toolchain
from harness.images.definition import Architecture, runtime_definition, workspace_definition
from harness.images.progress import OnProgress

_GLIBC_PROGRAMS = ("getconf", "getent", "iconv", "ldd", "locale")
_SCRIPTS = ("bin/.*-post-link.sh", "bin/fc-cache", "etc/conda/activate.d/*.sh", "etc/conda/env_vars.d/*.json")


def assemble(
    work: Path, architecture: Architecture, extras: Sequence[str], progress: OnProgress
) -> tuple[Path, bool]:
    """Return the layer, and whether its packages have scripts that must yet be run in it.

    An extra package takes the place of a pinned one by the same name.
    """
    definition = workspace_definition()
    tree = work / "tree"
    usr = tree / "usr"
    replaced = {conda.package_name(spec) for spec in extras}
    installed = conda.install(
        [*(spec for spec in definition.packages if conda.package_name(spec) not in replaced), *extras],
        usr,
        subdir=architecture.subdir,
        glibc=definition.glibc,
        as_of=None if extras else definition.as_of,
        prefix="/usr",
        companions=definition.companions,
        progress=progress,
    )
    whole = work / "programs"
    conda.install(
        list(definition.programs),
        whole,
        subdir=architecture.subdir,
        glibc=definition.glibc,
        as_of=definition.as_of,
        progress=progress,
    )
    for name in chain.from_iterable(definition.programs.values()):
        shutil.copy(whole / "bin" / name, _vacate(usr / "bin" / name))
    _add_glibc(conda.install_glibc(definition.glibc, work / "glibc", architecture, progress), usr)
    toolchain.index_character_sets(tree, "usr/lib/gconv", progress)
    toolchain.archive_locale(tree, "usr/lib/locale/C.utf8", progress)
    cache.remove_matching(usr, definition.prune)

    # Otherwise each new sandbox would compile all it imports. Checked, since these files can be edited.
    library = f"usr/lib/python{runtime_definition().python_series}"
    if (tree / library).is_dir():
        cache.remove_matching(tree / library, ["**/__pycache__"])
        toolchain.compile_bytecode(tree, library, "checked-hash", progress, strict=False)

    for name in definition.folders:
        (tree / name).mkdir(parents=True, exist_ok=True)
    for name, text in definition.files.items():
        _vacate(tree / name).write_text(text)
        (tree / name).chmod(0o755 if text.startswith("#!") else 0o644)
    owners = _add_users(tree, [user for package, user in definition.users.items() if package in installed])
    _add_short_names(usr / "bin", architecture)
    if (usr / "lib64").is_dir() and not (usr / "lib64").is_symlink():
        shutil.copytree(usr / "lib64", usr / "lib", symlinks=True, dirs_exist_ok=True)
    for name, target in definition.links.items():
        _vacate(tree / name).symlink_to(target)
    has_scripts = bool(extras) and any(any(usr.glob(pattern)) for pattern in _SCRIPTS)
    return layers.pack(tree, definition.folders, owners), has_scripts


def _add_users(tree: Path, users: Sequence[Mapping[str, Any]]) -> dict[str, int]:
    """Give each user an account, a group and a home. Returns the owner of each home."""
    for user in users:
        with (tree / "etc/passwd").open("a") as accounts, (tree / "etc/group").open("a") as groups:
            accounts.write("{name}:x:{id}:{id}::/{home}:/bin/bash\n".format_map(user))
            groups.write("{name}:x:{id}:\n".format_map(user))
        (tree / user["home"]).mkdir(parents=True, exist_ok=True)
    return {user["home"]: user["id"] for user in users}


def _add_short_names(programs: Path, architecture: Architecture) -> None:
    """Link `gcc`, `ar` and the like to conda's cross tools, whose names begin with their target."""
    prefix = f"{architecture.machine}-conda-linux-gnu-"
    names = {path.name.removeprefix(prefix): path.name for path in programs.glob(f"{prefix}*")}
    for name, target in {**names, "cc": "gcc", "c++": "g++"}.items():
        if (programs / target).exists() and not os.path.lexists(programs / name):
            (programs / name).symlink_to(target)


def _add_glibc(system: Path, usr: Path) -> None:
    for library in (system / "lib64").glob("*.so.*"):
        shutil.copy(library, _vacate(usr / "lib" / library.name))
    for name in _GLIBC_PROGRAMS:
        if not (usr / "bin" / name).exists():
            shutil.copy(system / "usr/bin" / name, usr / "bin")
    shutil.copy(system / "sbin/ldconfig", _vacate(usr / "bin/ldconfig"))
    shutil.copytree(system / "usr/lib64/locale/C.utf8", usr / "lib/locale/C.utf8")
    shutil.copytree(system / "usr/lib64/gconv", usr / "lib/gconv")


def _vacate(path: Path) -> Path:
    """Makes room for a new file. The old one may be a hard link into the cache of packages."""
    path.parent.mkdir(parents=True, exist_ok=True)
    cache.remove(path)
    return path
