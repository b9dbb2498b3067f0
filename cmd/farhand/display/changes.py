"""Formats a session's work: its diff, its diffstat, its commits and the files that the diff lacks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from farhand.app.advice import copy_command
from farhand.display import words
from farhand.display.terminal import Line, Style
from harness.text import list_names, one_line

if TYPE_CHECKING:
    from harness.workspace import FileChange, LeftBehind, Ref

_DIFF_STYLES: dict[str, Style] = {"+": "green", "-": "red", "@": "cyan"}
_MOST_REFS = 10
WHY_LEFT = {
    "ignored": "ignored by git",
    "worktree": "in a linked worktree",
    "late": "written by the check or a background job",
    "empty folder": "empty folders",
    "cache": "caches",
    "dependencies": "dependencies",
    "secret": "ignored, and named like secrets",
    "over budget": "ignored or late, and too large to store",
    "too large": "over the limits of a workspace",
    "no room": "no room on this disk",
    "unreadable": "unreadable",
    "unsupported": "names that git cannot store",
    "repository": "git data that could not be stored",
}


def file_name(path: str) -> str:
    """A path with line feeds and tabs shown as symbols, so that no name can pass for two."""
    return path.replace("\n", "␊").replace("\t", "␉")


def diffstat(changes: Sequence[FileChange], most: int | None = None) -> Iterator[Line]:
    """A line for each of the first `most` changed files, and one with the totals."""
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


def other_work(session: str, refs: Sequence[Ref], left_behind: Sequence[LeftBehind]) -> Iterator[Line]:
    """The agent's commits and what is not in the diff, each with the command that delivers it."""
    if refs:
        yield ["Commits, delivered by ", ("bold", f"farhand apply {session} --branch NAME"), ":"]
    for ref in refs[:_MOST_REFS]:
        newest = f": {one_line(ref.commits[0].subject, 60)}" if ref.commits else ""
        yield [
            f"  {ref.kind:<8} {ref_name(ref)}  ",
            ("dim", words.count(len(ref.commits), "commit") + newest),
        ]
    if len(refs) > _MOST_REFS:
        yield [("dim", f"  and {len(refs) - _MOST_REFS:,} more")]
    if stored := [each for each in left_behind if each.stored]:
        command = f"farhand apply {session} --with-ignored PATTERN"
        yield [("yellow", "Not in the diff,"), " but delivered by ", ("bold", command), ":"]
        yield from ([f"  {line}"] for line in _by_reason(stored))
    if unstored := [each for each in left_behind if each.only_in_sandbox]:
        command = copy_command(session, (each.path for each in unstored))
        yield [("yellow", "Only in the sandbox,"), " and copied out as by ", ("bold", command), ":"]
        yield from ([f"  {line}"] for line in _by_reason(unstored))
    if rest := [each for each in left_behind if not each.stored and not each.only_in_sandbox]:
        yield [("dim", f"Left out: {'; '.join(_by_reason(rest))}")]


def ref_name(ref: Ref) -> str:
    """A branch's or tag's name, with its nested repository if it is in one."""
    return one_line(ref.name) + (f" in {one_line(ref.repository)}" if ref.repository else "")


def _by_reason(left_behind: Sequence[LeftBehind]) -> Iterator[str]:
    for reason, why in WHY_LEFT.items():
        if names := list_names([each.path for each in left_behind if each.reason == reason]):
            yield f"{names} ({why})"


def diff(patch: bytes) -> Iterator[Line]:
    """A patch in colour, for reading. Only the patch's own bytes suit `git apply`."""
    for style, line in styled_diff(patch):
        yield [(style, line) if style else line]


def styled_diff(patch: bytes) -> Iterator[tuple[Style | None, str]]:
    """Each line of a patch, with its style."""
    in_header = False
    for line in patch.decode(errors="replace").split("\n")[:-1]:
        in_header = line.startswith("diff --git ") or (in_header and not line.startswith("@@"))
        yield "bold" if in_header else _DIFF_STYLES.get(line[:1]), line
