"""Fills in the `${…}` variables of a `devcontainer.json`."""

import hashlib
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

_VARIABLE = re.compile(r"\$\{([^:}]*)(?::([^:}]*)(?::([^}]*))?)?\}")


@dataclass
class Variables:
    """The values that are known before there is a container. Any other `${…}` is left for a shell."""

    local_folder: Path
    host: Mapping[str, str]
    """What `localEnv` may see."""
    container_folder: str | None = None
    unset: set[str] = field(default_factory=set)
    """The names that `localEnv` has been asked for, and had no value or default for."""

    def fill(self, value: Any) -> Any:
        """Return parsed JSON with the variables in its strings replaced."""
        return map_strings(value, lambda text: _VARIABLE.sub(self._value, text))

    def _value(self, match: re.Match[str]) -> str:
        kind, name, default = match.groups()
        if kind in ("localEnv", "env") and name:
            if name not in self.host and default is None:
                self.unset.add(name)
            return self.host.get(name, default or "")
        known = {
            "localWorkspaceFolder": str(self.local_folder),
            "localWorkspaceFolderBasename": self.local_folder.name,
            "containerWorkspaceFolder": self.container_folder,
            "containerWorkspaceFolderBasename": os.path.basename(self.container_folder or ""),
            "devcontainerId": hashlib.sha256(bytes(self.local_folder)).hexdigest()[:52],
        }
        return known.get(kind) or match[0]


def container_names(text: str) -> set[str]:
    """The names that a string asks `containerEnv` for."""
    return {name for kind, name, _ in _VARIABLE.findall(text) if kind == "containerEnv"}


def fill_from_container(text: str, environment: Mapping[str, str]) -> str:
    """Replace each `${containerEnv:NAME}`."""
    return _VARIABLE.sub(
        lambda match: environment.get(match[2], match[3] or "") if match[1] == "containerEnv" else match[0],
        text,
    )


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """Return parsed JSON with each string changed, except the keys."""
    match value:
        case str():
            return change(value)
        case list():
            return [map_strings(item, change) for item in value]
        case dict():
            return {key: map_strings(item, change) for key, item in value.items()}
    return value
