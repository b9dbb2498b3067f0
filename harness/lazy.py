"""Lets a package export a name without importing its module until somebody uses it."""

from collections.abc import Callable, Mapping
from importlib import import_module
from importlib.util import find_spec


def exporter(package: str, modules: Mapping[str, str]) -> Callable[[str], object]:
    """A `__getattr__` for `package`, which gives its modules, and the names that `modules` places in them."""

    def export(name: str) -> object:
        if name in modules:
            return getattr(import_module(f"{package}.{modules[name]}"), name)
        if name.isidentifier() and not name.startswith("_") and find_spec(f"{package}.{name}"):
            return import_module(f"{package}.{name}")
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return export
