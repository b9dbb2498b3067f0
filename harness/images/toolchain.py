"""The tools that a build runs on the host: pip, a Python that writes the runtime's bytecode, and glibc's.

They come from conda-forge, since Farhand's own environment may have no pip and another version of Python.
"""

import os
import platform
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

from harness.images import cache
from harness.images.definition import Architecture, architecture_named, content_hash, runtime_definition
from harness.images.errors import ImageError
from harness.images.progress import OnProgress, Progress

_OLDEST_MANYLINUX = 17


def install_wheels(target: Path, architecture: Architecture, progress: OnProgress) -> None:
    """Unpacks the runtime's wheels, from whichever index the user's pip would ask."""
    definition = runtime_definition()
    pip = _toolchain(progress) / f"lib/python{definition.python_series}/site-packages/pip"
    newest = int(definition.glibc.partition(".")[2])
    tags = [f"manylinux_2_{minor}" for minor in range(newest, _OLDEST_MANYLINUX - 1, -1)] + ["manylinux2014"]
    # Settings meant for the user's own environments, which would clash with --target or with the pins.
    env = {**os.environ, "PIP_REQUIRE_VIRTUALENV": "0", "PIP_USER": "0", "PIP_CONSTRAINT": os.devnull}
    if index := env.get("UV_DEFAULT_INDEX") or env.get("UV_INDEX_URL"):
        env.setdefault("PIP_INDEX_URL", index)
    progress(Progress("Fetching wheels"))
    _run(
        # Farhand's own Python runs pip, since it trusts the certificates that the user does.
        [sys.executable, "-I", "-B", str(pip), "install", "--quiet", "--no-input"],
        ["--no-deps", "--no-compile", "--only-binary=:all:", "--disable-pip-version-check"],
        [f"--target={target}", f"--python-version={definition.python_series}", "--implementation=cp"],
        [f"--platform={tag}_{architecture.machine}" for tag in tags],
        definition.wheels,
        env=env,
        failure="Cannot fetch the runtime's wheels. Check the network and pip's index (PIP_INDEX_URL).",
    )


def compile_bytecode(
    tree: Path,
    folder: str,
    mode: Literal["checked-hash", "unchecked-hash"],
    progress: OnProgress,
    *,
    strict: bool = True,
) -> None:
    """Compiles `folder` within `tree`, which will be the root of a container.

    Unless `strict`, files that do not compile are passed over: packages ship such files as test data.
    """
    toolchain = _toolchain(progress)
    python = _launcher(toolchain, toolchain / "bin/python")
    progress(Progress("Compiling bytecode"))
    _run(
        [*python, "-I", "-m", "compileall", "-q", "-f", f"--invalidation-mode={mode}"],
        ["-s", str(tree), "-p", "/", str(tree / folder)],
        env={},
        failure=f"Cannot compile /{folder}." if strict else None,
    )


def index_character_sets(tree: Path, folder: str, progress: OnProgress) -> None:
    """Fills glibc's gconv-modules.cache, without which each program in a UTF-8 locale parses the whole list.

    That is a third of the time that bash takes to start. The tool runs only on Linux.
    """
    if sys.platform != "linux":
        return
    toolchain = _toolchain(progress)
    modules = tree / folder / "gconv-modules"
    # This iconvconfig is older than gconv-modules.d.
    parts = [modules, *sorted(modules.parent.glob("gconv-modules.d/*.conf"))]
    modules.write_bytes(b"\n".join(part.read_bytes() for part in parts))
    cache.remove(modules.with_suffix(".d"))
    _run(
        _launcher(toolchain, _sysroot(toolchain) / "usr/sbin/iconvconfig"),
        ["--nostdlib", f"--prefix={tree}", f"--output={modules}.cache", f"/{folder}"],
        env={},
        failure=f"Cannot index /{folder}.",
    )


def archive_locale(tree: Path, folder: str, progress: OnProgress) -> None:
    """Packs a locale into glibc's locale-archive, so that a program opens one file for it and not twelve."""
    if sys.platform != "linux":
        return
    toolchain = _toolchain(progress)
    _run(
        _launcher(toolchain, _sysroot(toolchain) / "usr/bin/localedef"),
        [f"--prefix={tree}", "--add-to-archive", str(tree / folder)],
        env={},
        failure=f"Cannot archive /{folder}.",
    )


def product_name() -> str:
    return f"toolchain-{content_hash(_specs(), platform.machine())}"


def _specs() -> list[str]:
    definition = runtime_definition()
    return [f"python={definition.python}", f"pip={definition.pip}"]


def _toolchain(progress: OnProgress) -> Path:
    definition = runtime_definition()

    def make(work: Path) -> Path:
        from harness.images import conda

        subdir = conda.host_subdir()
        glibc = [f"sysroot_{subdir}={definition.glibc}"] if sys.platform == "linux" else []
        conda.install(
            [*_specs(), *glibc],
            work / "tree",
            subdir=subdir,
            glibc=definition.glibc,
            as_of=definition.as_of,
            progress=progress,
        )
        return work / "tree"

    return cache.product(product_name(), make, progress)


def _sysroot(toolchain: Path) -> Path:
    return toolchain / f"{architecture_named(platform.machine()).machine}-conda-linux-gnu/sysroot"


def _launcher(toolchain: Path, program: Path) -> list[str]:
    if sys.platform != "linux":
        return [str(program)]
    # Its own loader, for hosts that have no glibc in the usual place, such as Alpine and NixOS.
    glibc = _sysroot(toolchain) / "lib64"
    loader = glibc / architecture_named(platform.machine()).loader
    return [str(loader), "--library-path", str(glibc), str(program)]


def _run(*words: Sequence[str], env: Mapping[str, str], failure: str | None) -> None:
    done = subprocess.run(
        [word for group in words for word in group],
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    )
    if done.returncode and failure:
        raise ImageError(f"{failure}\n{done.stdout[-2000:].strip()}")
