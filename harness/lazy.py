"""Lets a package export a name without importing its module until somebody uses it."""

from collections.abc import Callable, Mapping
from importlib import import_module


def exporter(package: str, modules: Mapping[str, str]) -> Callable[[str], object]:
    """A `__getattr__` for `package`. `modules` says in which of its modules each name is."""

    def export(name: str) -> object:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.{modules[name]}"), name)

    return export
