"""What a session did to the project's files."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from farhand.display import words
from farhand.terminal import Line, Style

if TYPE_CHECKING:
    from harness.workspace import FileChange

_DIFF_STYLES: dict[str, Style] = {"+": "green", "-": "red", "@": "cyan"}


def file_name(path: str) -> str:
    """On one line, so that no name can pass for two."""
    return path.replace("\n", "␊").replace("\t", "␉")


def diffstat(changes: Sequence[FileChange], most: int | None = None) -> Iterator[Line]:
    shown = changes[:most]
    width = min(max((len(change.path) for change in shown), default=0), 60)
    for change in shown:
        name = f"  {change.status:<8} {file_name(change.path):<{width}}  "
        if change.added is None:
            yield [name, ("dim", "binary")]
        else:
            yield [name, ("green", f"+{change.added}"), " ", ("red", f"-{change.removed}")]
    if len(changes) > len(shown):
        yield [("dim", f"  and {len(changes) - len(shown):,} more")]
    added = sum(change.added or 0 for change in changes)
    removed = sum(change.removed or 0 for change in changes)
    yield [
        f"{words.count(len(changes), 'file')} changed, +{added} -{removed}"
        if changes
        else "No files changed."
    ]


def diff(patch: bytes) -> Iterator[Line]:
    """For reading. Only the patch's own bytes suit `git apply`."""
    for style, line in styled_diff(patch):
        yield [(style, line) if style else line]


def styled_diff(patch: bytes) -> Iterator[tuple[Style | None, str]]:
    in_header = False
    for line in patch.decode(errors="replace").split("\n")[:-1]:
        in_header = line.startswith("diff --git ") or (in_header and not line.startswith("@@"))
        yield "bold" if in_header else _DIFF_STYLES.get(line[:1]), line
