"""Installs conda-forge packages for any platform into a folder. None of their code runs on the host."""

import asyncio
import os
from collections.abc import Mapping, Sequence
from datetime import UTC, date, datetime, time
from itertools import count
from pathlib import Path

import rattler
from rattler.exceptions import InvalidMatchSpecError, SolverError
from rattler.install import InstallerReporter

from harness.errors import UsageError
from harness.images import cache
from harness.images.definition import Architecture
from harness.images.errors import ImageError
from harness.images.progress import OnProgress, Progress

CHANNEL_VARIABLE = "FARHAND_CONDA_CHANNEL"


def host_subdir() -> str:
    return str(rattler.Subdir.current())


def package_name(spec: str) -> str:
    """Such as "nodejs" for "nodejs>=22"."""
    try:
        return str(rattler.MatchSpec(spec).name.normalized)
    except InvalidMatchSpecError as error:
        raise UsageError(f"{spec!r} is not a package ({error}). Write it as nodejs or nodejs=22.") from error


def install(
    specs: Sequence[str],
    folder: Path,
    *,
    subdir: str,
    glibc: str,
    as_of: date | None,
    progress: OnProgress,
    prefix: str | None = None,
    companions: Mapping[str, Sequence[str]] | None = None,
) -> set[str]:
    """Fill `folder`, and return the names of all that was installed.

    Packages embed their location: `prefix` is where they will be when they run. `companions` lists, by a
    package's name, more to install if that one is.
    """
    channel = os.environ.get(CHANNEL_VARIABLE) or "conda-forge"
    system = {"__unix": "0", "__linux": "5.14", "__glibc": glibc}
    virtual = [
        rattler.GenericVirtualPackage(
            rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0")
        )
        for name, version in system.items()
    ]

    async def solve(wanted: Sequence[str]) -> list[rattler.RepoDataRecord]:
        records = await rattler.solve(
            [channel],
            wanted,
            gateway=rattler.Gateway(cache_dir=cache.folder("repodata")),
            platforms=[rattler.Subdir(subdir), rattler.Subdir("noarch")],
            virtual_packages=virtual if subdir.startswith("linux") else rattler.VirtualPackage.detect(),
            exclude_newer=datetime.combine(as_of, time(), UTC) if as_of else None,
            timestamp_policy="allow-missing",
            # What a compiler links against must be no newer than the library that will run it.
            constraints=[f"sysroot_{subdir}<={glibc}"],
        )
        names = {record.name.normalized for record in records}
        called_for = {spec for name in names for spec in (companions or {}).get(name, ())}
        missing = sorted(spec for spec in called_for if package_name(spec) not in names)
        return await solve([*wanted, *missing]) if missing else records

    async def solve_and_install() -> set[str]:
        progress(Progress("Choosing packages"))
        records = await solve(specs)
        await rattler.install(
            records,
            folder,
            cache_dir=cache.folder("packages"),
            platform=rattler.Subdir(subdir),
            execute_link_scripts=False,
            show_progress=False,
            reporter=_Reporter(len(records), progress),  # type: ignore[abstract]
            alternative_target_prefix=prefix,
        )
        return {record.name.normalized for record in records}

    try:
        return asyncio.run(solve_and_install())
    except SolverError as error:
        raise ImageError(f"conda-forge has no such set of packages for {subdir}. {error}".strip()) from error
    except Exception as error:  # rattler's errors have no common base.
        raise ImageError(
            f"Cannot fetch packages from conda-forge: {error}. "
            f"Check the network and the disk, or name a mirror in {CHANNEL_VARIABLE}."
        ) from error


def install_glibc(version: str, folder: Path, architecture: Architecture, progress: OnProgress) -> Path:
    """Returns a folder laid out like the root of a system, with the loader and libraries in `lib64`."""
    subdir = architecture.subdir
    install(
        [f"sysroot_{subdir}={version}"], folder, subdir=subdir, glibc=version, as_of=None, progress=progress
    )
    return folder / f"{architecture.machine}-conda-linux-gnu" / "sysroot"


class _Reporter(InstallerReporter):
    def __init__(self, total: int, progress: OnProgress) -> None:
        self._total = total
        self._done = count(1)
        self._progress = progress

    def on_transaction_operation_complete(self, operation: int) -> None:
        self._progress(Progress("Fetching packages", next(self._done), self._total))
