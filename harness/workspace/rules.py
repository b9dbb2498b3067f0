"""Which files belong in a workspace, judged by their names, and how much of them."""

import re
import unicodedata
from collections.abc import Collection
from fnmatch import fnmatchcase

from harness.workspace.errors import WorkspaceError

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
CACHE_SUFFIXES = (b".pyc", b".egg-info")
MARKERS = (b"pyvenv.cfg", b"CACHEDIR.TAG")
"""Files that mark a folder of any name as a virtual environment or a cache, such as Cargo's `target`."""

_SECRET = (
    rb"(?is)\.env|\.env\..*|.*\.env|\.envrc|[._]netrc|\.npmrc|\.pypirc|\.pgpass|\.htpasswd|\.git-credentials"
    rb"|\.ssh|\.aws|\.gnupg|\.kube|kubeconfig|id_(rsa|dsa|ecdsa|ed25519)(_\w+)?|.*\.tfstate(\.backup)?"
    rb"|.*\.(pem|key|p12|pfx|jks|keystore|kdbx|ppk|tfvars)"
    rb"|\.?(secrets?|credentials)\.(json|ya?ml|toml|ini|txt)|(service[-_]account|client_secret).*\.json"
)
_TEMPLATE_SUFFIXES = (b".example", b".sample", b".template", b".dist")

# NTFS drops trailing dots and spaces, and has streams and short names. HFS+ ignores some code points.
_GIT_FOLDER = rb"(?is)(?:^|[/\\])(?:\.git|git~1)[. ]*(?:[:/\\]|\Z)"
_INVISIBLE = rb"\xe2\x80[\x8c-\x8f\xaa-\xae]|\xe2\x81[\xaa-\xaf]|\xef\xbb\xbf"


def is_cache(name: bytes) -> bool:
    return name in CACHE_NAMES or name.endswith(CACHE_SUFFIXES)


def looks_secret(name: bytes) -> bool:
    return re.fullmatch(_SECRET, name) is not None and not name.endswith(_TEMPLATE_SUFFIXES)


def is_storable(path: bytes, *, link: bool = False) -> bool:
    """Whether a path stays inside its folder, and is outside `.git` on every file system."""
    parts = path.split(b"/")
    if len(path) > 255 and (
        len(path) > MAX_PATH_BYTES or len(parts) > MAX_DEPTH or max(map(len, parts)) > 255
    ):
        return False
    if b"" in parts or b"." in parts or b".." in parts:
        return False
    plain = (path if path.isascii() else re.sub(_INVISIBLE, b"", path)).lower()
    if b"gi" not in plain:
        return True
    # Git refuses to check out a link by this name.
    return not re.search(_GIT_FOLDER, plain) and not (link and re.search(rb"\.gitmodules|gi\w*~\d", plain))


def matches(pattern: bytes, path: bytes) -> bool:
    """As in `.gitignore`, a pattern with no slash before its end matches a name at any depth."""
    pattern = pattern.rstrip(b"/").removesuffix(b"/**")
    if b"/" not in pattern:
        return fnmatchcase(path.rpartition(b"/")[2], pattern)
    return fnmatchcase(path, _anchored(pattern)) or fnmatchcase(path, _anchored(pattern).replace(b"**/", b""))


def may_match_below(pattern: bytes, folder: bytes) -> bool:
    if b"/" not in pattern.rstrip(b"/"):
        return False
    for wanted, name in zip(_anchored(pattern).split(b"/")[:-1], folder.split(b"/"), strict=False):
        if wanted == b"**":
            return True
        if not fnmatchcase(name, wanted):
            return False
    return folder.count(b"/") < _anchored(pattern).count(b"/")


def _anchored(pattern: bytes) -> bytes:
    return pattern.removeprefix(b"./").strip(b"/")


def folded(path: bytes) -> str:
    """The same for two paths that some file system takes for one."""
    return unicodedata.normalize("NFD", path.decode(errors="surrogateescape").casefold())


def parents(path: bytes) -> list[bytes]:
    """The folders that lead to a path, outermost first."""
    parts = path.split(b"/")
    return [b"/".join(parts[:depth]) for depth in range(1, len(parts))]


def folders_of(paths: Collection[bytes]) -> set[bytes]:
    innermost = {path.rpartition(b"/")[0] for path in paths} - {b""}
    return innermost.union(*map(parents, innermost))


def check_size(folder: str, files: int, size: int) -> None:
    if files > MAX_FILES or size > MAX_TOTAL_BYTES:
        raise WorkspaceError(
            f"{folder} is too large for a workspace: the limits are {MAX_FILES:,} files and "
            f"{MAX_TOTAL_BYTES >> 30} GiB. List bulky folders in .gitignore, or work in a subfolder."
        )
