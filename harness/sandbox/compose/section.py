"""`Section`: a mapping of a Compose file that knows which of its keys have been followed."""

from collections.abc import Iterator, Mapping
from typing import Any

from harness.sandbox.compose.project import Project, trust_option
from harness.sandbox.compose.source import ComposeError


class Section:
    """Each key is taken by the code that follows it. `check` refuses, by name, any that nothing took."""

    def __init__(self, values: Mapping[str, Any] | None, project: Project, path: str = "") -> None:
        self.project = project
        self._path = path
        self._left = {key: value for key, value in (values or {}).items() if value is not None}
        self._children: list[Section] = []
        self._problems: list[str] = []

    def take(self, key: str, default: Any = None) -> Any:
        """Return a key's value, and count the key as followed."""
        return self._left.pop(key, default)

    def take_all(self, *keys: str, **renamed: str) -> dict[str, Any]:
        """Take those of these keys that are there. `new="old"` returns the key "old" under the name "new"."""
        names = {**dict(zip(keys, keys, strict=True)), **renamed}
        return {new: self.take(old) for new, old in names.items() if old in self._left}

    def take_if(self, key: str, *values: object) -> None:
        """Take a key only if it has one of these values, which ask for what is done anyway."""
        if self._left.get(key) in values:
            self.take(key)

    def section(self, key: str) -> "Section":
        """Take a key whose value is a mapping."""
        return self._child(self.take(key), key)

    def sections(self, key: str) -> Iterator["Section"]:
        """Take a key whose value is a list of mappings."""
        return (self._child(item, f"{key}[{index}]") for index, item in enumerate(self.take(key, ())))

    def named(self, key: str) -> dict[str, "Section"]:
        """Take a key whose value maps names to mappings."""
        return {name: self._child(item, f"{key}.{name}") for name, item in self.take(key, {}).items()}

    def refuse(self, key: str, why: str) -> None:
        """Record that a key cannot be followed."""
        self._problems.append(f"{self._name(key)}: {why}")

    def require_trust(self, key: str, why: str) -> None:
        """Refuse a key that reaches the host, unless the file is trusted."""
        if not self.project.is_trusted:
            self.refuse(key, f"{why}, which needs {trust_option()}")

    def allows_path(self, key: str, path: str) -> bool:
        """Whether a path of the host may be read. If not, the key is refused."""
        if not self.project.holds(path):
            self.require_trust(key, f"{path} is {self.project.outside}")
        elif self.project.is_secret(path):
            self.require_trust(key, f"{path} is named like a secret")
        else:
            return True
        return self.project.is_trusted

    def check(self) -> None:
        """Raise one ComposeError for all the keys, at any depth, that were refused or not taken."""
        if problems := list(self._all_problems()):
            raise ComposeError("The Compose file is refused.\n" + "\n".join(f"- {p}." for p in problems))

    def _all_problems(self) -> Iterator[str]:
        yield from self._problems
        for key, value in self._left.items():
            if not key.startswith("x-") and value not in ({}, []):
                yield f"{self._name(key)}: Farhand cannot follow this key, or this value of it"
        for child in self._children:
            yield from child._all_problems()

    def _child(self, values: Mapping[str, Any] | None, key: str) -> "Section":
        self._children.append(child := Section(values, self.project, self._name(key)))
        return child

    def _name(self, key: str) -> str:
        return ".".join(filter(None, (self._path, key)))
