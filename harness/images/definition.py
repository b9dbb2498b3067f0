"""Reads the TOML definitions of the runtime and the default image, and hashes what goes into a build."""

import hashlib
import tomllib
from dataclasses import dataclass
from datetime import date
from functools import cache
from pathlib import Path
from typing import Any

from harness.images.errors import ImageError

ROOT = "/.farhand"
RUNTIME = f"{ROOT}/runtime"
AGENT = f"{ROOT}/agent"
PYTHON = (f"{RUNTIME}/bin/python", "-I", "-X", "utf8")
"""Starts the runtime's Python in any image. The binary names the runtime's own loader and libc."""

_HERE = Path(__file__).parent


@dataclass(frozen=True, slots=True)
class Architecture:
    """A processor architecture, by each of the names that tools use for it."""

    name: str
    """As Docker and Kubernetes say it."""
    machine: str
    """As wheels and compilers say it."""
    subdir: str
    """As conda says it."""
    loader: str


ARCHITECTURES = (
    Architecture("amd64", "x86_64", "linux-64", "ld-linux-x86-64.so.2"),
    Architecture("arm64", "aarch64", "linux-aarch64", "ld-linux-aarch64.so.1"),
)


def architecture_named(name: str) -> Architecture:
    """Find an architecture by its Docker or machine name. Raises ImageError if it is not supported."""
    for architecture in ARCHITECTURES:
        if name in (architecture.name, architecture.machine):
            return architecture
    raise ImageError(f"Farhand has no runtime for the architecture {name!r}. Use an amd64 or arm64 image.")


@dataclass(frozen=True, slots=True)
class RuntimeDefinition:
    """The content of `images/runtime.toml`."""

    as_of: date
    python: str
    glibc: str
    packages: list[str]
    wheels: list[str]
    pip: str
    libraries: list[str]
    prune: list[str]

    @property
    def python_series(self) -> str:
        """Such as "3.13": what decides the bytecode and the wheels."""
        return self.python.rpartition(".")[0]


@dataclass(frozen=True, slots=True)
class WorkspaceDefinition:
    """The content of `images/workspace.toml`."""

    as_of: date
    glibc: str
    packages: list[str]
    prune: list[str]
    config: dict[str, Any]
    programs: dict[str, list[str]]
    folders: dict[str, int]
    links: dict[str, str]
    files: dict[str, str]
    """Those of the table, and those under `images/workspace/`."""
    companions: dict[str, list[str]]
    users: dict[str, dict[str, Any]]
    activation: str
    """The text of `images/activate.sh`."""


@cache
def runtime_definition() -> RuntimeDefinition:
    return RuntimeDefinition(**_read("runtime.toml"))


@cache
def workspace_definition() -> WorkspaceDefinition:
    fields, folder = _read("workspace.toml"), _HERE / "definitions"
    for path in sorted((folder / "workspace").rglob("[!.]*")):
        if path.is_file():
            fields["files"][str(path.relative_to(folder / "workspace"))] = path.read_text("utf-8")
    return WorkspaceDefinition(**fields, activation=(folder / "activate.sh").read_text("utf-8"))


def _read(name: str) -> dict[str, Any]:
    return tomllib.loads((_HERE / "definitions" / name).read_text("utf-8"))


@cache
def recipe(module: str) -> str:
    """The hash of a module that lays out files, so that a change to it renames what it builds."""
    return content_hash((_HERE / f"{module}.py").read_bytes())


def content_hash(*parts: object) -> str:
    """A short hash of the parts, for naming a build. Each part must have a stable `repr`."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]
