"""Parses the name and description in a SKILL.md's front matter, tolerating invalid YAML."""

import re

import yaml

from harness.skills.files import UnusableFileError

MAX_BYTES = 16 << 10

_FENCED = re.compile(r"\s*+-{3,}+[^\S\n]*+\n(.*?)^(?:-{3,}+|\.\.\.)[^\S\n]*+$", re.DOTALL | re.MULTILINE)


def front_matter(text: str) -> tuple[str, str]:
    """Return the name, which may be empty, and the description. Raises `UnusableFileError` if missing."""
    fenced = _FENCED.match(text)
    if fenced is None:
        raise UnusableFileError(
            f"it does not open with front matter between two lines of ---, within {MAX_BYTES >> 10} KiB"
        )
    source = fenced[1].expandtabs(2)  # YAML refuses tabs nearly everywhere.
    fields = _mapping(source)
    name, description = (_field(key, fields, source) for key in ("name", "description"))
    if not description:
        raise UnusableFileError("its front matter has no `description`")
    return name, description


def _field(key: str, fields: dict[str, object], source: str) -> str:
    value = fields.get(key)
    if isinstance(value, str):
        return value.strip()
    # Not YAML as a whole, most often for a colon in an unquoted description. Take this one entry as
    # YAML if it is, and else as it was typed.
    entry = re.search(
        rf"^{key}[^\S\n]*+:(.*+(?:\n(?![\w-]++:|#).*+)*+)", source, re.MULTILINE | re.IGNORECASE
    )
    if entry is None:
        return ""
    value = _mapping(f"{key}: {entry[1]}").get(key)
    return (value if isinstance(value, str) else re.sub(r"\A\s*+[>|][+-]?\s", "", entry[1])).strip()


def _mapping(source: str) -> dict[str, object]:
    try:
        # This loader makes only strings, lists and mappings: `name: 2048` and `name: no` are names.
        loaded = yaml.load(source, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError):
        return {}
    return {key.lower(): value for key, value in loaded.items()} if isinstance(loaded, dict) else {}
