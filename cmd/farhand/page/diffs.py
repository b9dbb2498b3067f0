"""Reads a session's diffs, for each turn and in all, and truncates them to what a browser can hold."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from operator import itemgetter

from farhand.display.changes import styled_diff
from harness.session.items import Checkpointed, Forked, Item, Responded
from harness.workspace import FileChange, LeftBehind, Ref, Workspace

_MOST_BYTES_IN_ALL = 4 << 20
_MOST_BYTES_OF_A_TURN = 256 << 10
_MOST_BYTES_OF_TURNS = 16 << 20


@dataclass(frozen=True, slots=True)
class Diff:
    """One patch, styled and truncated."""

    runs: Sequence[tuple[str | None, str]]
    """Neighbouring lines of one style."""
    omitted_lines: int


@dataclass(frozen=True, slots=True)
class Diffs:
    """All that the page shows of a session's work."""

    files: Sequence[FileChange] = ()
    whole: Diff | None = None
    by_turn: Mapping[int, Diff] = field(default_factory=dict)
    refs: Sequence[Ref] = ()
    left_behind: Sequence[LeftBehind] = ()
    problem: str = ""
    """Why the checkpoints could not be read."""


def read_diffs(workspace: Workspace, history: Sequence[Item]) -> Diffs:
    """Read the diffs between the history's checkpoints. It blocks, since it runs git."""
    calling = [0, *(item.turn for item in history if isinstance(item, Responded) and item.statuses)]
    saved = {0: workspace.baseline}
    for item in history:
        if isinstance(item, Checkpointed | Forked) and item.checkpoint:
            # A turn that only talked changed nothing, whenever its checkpoint was taken.
            saved[calling[bisect_right(calling, item.turn) - 1]] = item.checkpoint
    steps = [(turn, old, new) for (_, old), (turn, new) in pairwise(sorted(saved.items())) if old != new]
    share = min(_MOST_BYTES_OF_A_TURN, _MOST_BYTES_OF_TURNS // max(len(steps), 1))
    with ThreadPoolExecutor() as threads:
        each = threads.map(lambda step: _cut(workspace.diff(step[2], since=step[1]), share), steps)
        by_turn = {turn: diff for (turn, _, _), diff in zip(steps, each, strict=True) if diff}
    whole = _cut(workspace.diff(since=workspace.baseline), _MOST_BYTES_IN_ALL)
    return Diffs(
        workspace.diffstat(since=workspace.baseline),
        whole,
        by_turn,
        workspace.commits(),
        workspace.left_behind(),
    )


def _cut(patch: bytes, most: int) -> Diff | None:
    if not patch:
        return None
    patch = b"".join(_without_binary(patch))
    runs = groupby(styled_diff(patch[:most]), key=itemgetter(0))
    return Diff(
        [(style, "\n".join(line for _, line in lines)) for style, lines in runs], patch.count(b"\n", most)
    )


def _without_binary(patch: bytes) -> Iterator[bytes]:
    """Replace each binary patch with a note. A file's lines have a prefix, so none passes for a header."""
    first, *binaries = patch.split(b"\nGIT binary patch\n")
    yield first
    for binary in binaries:
        yield b"\nThe file is binary.\n"
        if (start := binary.find(b"\ndiff --git ")) >= 0:
            yield binary[start + 1 :]
