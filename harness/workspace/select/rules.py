"""Rules on paths: caches, secrets, storable names, include patterns and size limits. No I/O."""

import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Set
from functools import cache

from harness.secret_names import is_secret_path as is_secret_path
from harness.secret_names import looks_secret as looks_secret
from harness.workspace.errors import WorkspaceError

Segments = tuple[bytes, ...]
"""A pattern, split at its slashes."""

MAX_FILES = 500_000
MAX_FILE_BYTES = 1 << 30
MAX_TOTAL_BYTES = 8 << 30
MAX_PATH_BYTES = 2048
MAX_DEPTH = 200

DEPENDENCY_NAMES = frozenset({b"node_modules", b".venv", b"bower_components", b"__pypackages__"})
CACHE_NAMES = frozenset(
    b"__pycache__ .pytest_cache .mypy_cache .ruff_cache .hypothesis .tox .nox .eggs .ipynb_checkpoints "
    b".gradle .next .parcel-cache .turbo .coverage .DS_Store".split()
)
GENERATED_NAMES = DEPENDENCY_NAMES | CACHE_NAMES
CACHE_SUFFIXES = (b".pyc", b".egg-info")
MARKERS = (b"pyvenv.cfg", b"CACHEDIR.TAG")
"""Files that mark a folder of any name as a virtual environment or a cache, such as Cargo's `target`."""

# NTFS drops trailing dots and spaces, and has streams and short names. HFS+ ignores some code points.
_GIT_FOLDER = rb"(?is)(?:^|[/\\])(?:\.git|git~1)[. ]*(?:[:/\\]|\Z)"
_INVISIBLE = rb"\xe2\x80[\x8c-\x8f\xaa-\xae]|\xe2\x81[\xaa-\xaf]|\xef\xbb\xbf"

# Git knows these, as in `[[:digit:]]`, and pathspec does not.
_CHARACTER_CLASSES = {
    b"alnum": b"0-9A-Za-z",
    b"alpha": b"A-Za-z",
    b"blank": b" \t",
    b"digit": b"0-9",
    b"lower": b"a-z",
    b"space": b" \t\n\r",
    b"upper": b"A-Z",
    b"xdigit": b"0-9A-Fa-f",
}


def is_cache(name: bytes) -> bool:
    """Whether a file or a folder of this name is one that tools generate."""
    return name in CACHE_NAMES or name.endswith(CACHE_SUFFIXES)


def is_storable(path: bytes, *, link: bool = False) -> bool:
    """Whether a path stays inside its folder, and is outside `.git` on every file system."""
    parts = path.split(b"/")
    is_long = len(path) > 255
    if is_long and (len(path) > MAX_PATH_BYTES or len(parts) > MAX_DEPTH or max(map(len, parts)) > 255):
        return False
    if b"" in parts or b"." in parts or b".." in parts:
        return False
    plain = (path if path.isascii() else re.sub(_INVISIBLE, b"", path)).lower()
    if b"gi" not in plain:
        return True
    # Git refuses to check out a link by this name.
    return not re.search(_GIT_FOLDER, plain) and not (link and re.search(rb"\.gitmodules|gi\w*~\d", plain))


def matches(pattern: bytes, path: bytes, *, is_file: bool = False) -> bool:
    """Whether an include pattern names this very path, by the rules of `.gitignore`.

    A pattern that names a folder, as `data/` and `data/**` do, does not name what is in it.
    Give `is_file` for a path that is known not to be a folder.
    """
    segments, folders_only = _parse(pattern)
    return not (folders_only and is_file) and () in remainders(segments, path.split(b"/"))


def may_match_below(pattern: bytes, folder: bytes) -> bool:
    """Whether a pattern could match a path inside this folder. False if it has no slash before its end."""
    return b"/" in pattern.rstrip(b"/") and any(remainders(_parse(pattern)[0], folder.split(b"/")))


def remainders(segments: Segments, names: Iterable[bytes]) -> set[Segments]:
    """The pattern's possible unmatched tails after these path components. An empty tail is a full match."""
    left = {segments}
    for name in names:
        left = {rest for each in left for rest in _advance(each, name)}
    return left


def _advance(segments: Segments, name: bytes) -> tuple[Segments, ...]:
    if not segments:
        return ()
    if segments[0] == b"**":
        return segments, *(_advance(segments[1:], name) if segments[1:] else [()])
    return (segments[1:],) if _name_matcher(segments[0])(name) else ()


@cache
def _parse(pattern: bytes) -> tuple[Segments, bool]:
    """Returns a pattern's segments from the top, and whether it names only folders."""
    body = pattern.rstrip(b"/")
    segments = [each for each in body.split(b"/") if each not in (b"", b".")]
    folders_only = body != pattern
    while len(segments) > 1 and segments[-1] == b"**":
        segments, folders_only = segments[:-1], True
    return (*segments,) if b"/" in body else (b"**", *segments), folders_only


@cache
def _name_matcher(glob: bytes) -> Callable[[bytes], object]:
    if not re.search(rb"[*?[\\]", glob):
        return glob.__eq__
    # Imported late: most commands match no wildcard.
    from pathspec import GitIgnoreSpec

    glob = re.sub(rb"\[:(\w+):\](?=.*\])", lambda found: _CHARACTER_CLASSES.get(found[1], found[0]), glob)
    try:
        # Between slashes, "!", "#" and spaces are ordinary characters. Git compares bytes, as Latin-1 does.
        spec = GitIgnoreSpec.from_lines([f"/{glob.decode('latin-1')}/"])
    except (ValueError, re.error):  # As in git, a malformed pattern matches nothing.
        return lambda name: False
    return lambda name: spec.match_file(name.decode("latin-1") + "/")


def folded(path: bytes) -> str:
    """The path case-folded and Unicode-normalised, to find names that collide on some file systems."""
    return unicodedata.normalize("NFD", path.decode(errors="surrogateescape").casefold())


def parents(path: bytes) -> list[bytes]:
    """The folders that lead to a path, outermost first."""
    parts = path.split(b"/")
    return [b"/".join(parts[:depth]) for depth in range(1, len(parts))]


def is_under(path: bytes, tops: Set[bytes]) -> bool:
    """Whether a path is one of `tops`, or lies inside one."""
    return not tops.isdisjoint((path, *parents(path)))


def folders_of(paths: Collection[bytes]) -> set[bytes]:
    """All the folders that lead to any of these paths."""
    innermost = {path.rpartition(b"/")[0] for path in paths} - {b""}
    return innermost.union(*map(parents, innermost))


def check_size(folder: str, files: int, size: int) -> None:
    """Raises WorkspaceError if so many files or bytes are over a workspace's limits."""
    if files > MAX_FILES or size > MAX_TOTAL_BYTES:
        raise WorkspaceError(
            f"{folder} is too large for a workspace: the limits are {MAX_FILES:,} files and "
            f"{MAX_TOTAL_BYTES >> 30} GiB. List bulky folders in .gitignore, or work in a subfolder."
        )
