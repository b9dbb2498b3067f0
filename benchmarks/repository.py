"""A git repository of real source files: those of Python and of the packages that are installed here."""

import shutil
import sysconfig
import tempfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from benchmarks.peers import install
from benchmarks.programs import output
from benchmarks.run import CACHE
from harness.bench.sampling import expect

_SOURCES = {".py", ".pyi", ".h", ".cc", ".pyx", ".pxd", ".js", ".md", ".rst", ".txt"}
_PLAIN_GIT = {"GIT_CONFIG_GLOBAL": "/dev/null", "GIT_CONFIG_NOSYSTEM": "1"}
EDITED = ("a.txt", "b.txt", "c.txt")
"""At its root, for a benchmark to change."""


def repository(files: int) -> Path:
    """It is made once, and given with no uncommitted edits."""
    folder = CACHE / f"repository-{files}"
    if not folder.exists():
        work = Path(tempfile.mkdtemp(dir=CACHE))
        for name in EDITED:
            (work / name).write_text("A line.\n")
        for source, path in islice(_sources(), files - len(EDITED)):
            (work / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, work / path)
        git(work, "init")
        git(work, "add", "--force", ".")
        expect(git(work, "ls-files", "-z").count(0), files, "The number of source files on this machine")
        git(
            work, "-c", "user.name=Farhand", "-c", "user.email=", "-c", "gc.auto=0", "commit", "-m", "Sources"
        )
        git(work, "gc")
        work.rename(folder)
    git(folder, "checkout", "--", *EDITED)
    return folder


def git(folder: Path, *words: str) -> bytes:
    return output("git", *words, cwd=folder, env=_PLAIN_GIT)


def _sources() -> Iterator[tuple[Path, Path]]:
    yield from _under(Path(sysconfig.get_path("purelib")), "packages")
    yield from _under(Path(sysconfig.get_path("stdlib")), "python")
    (more,) = install.environment("mini-swe-agent", install.MINI_SWE_AGENT).glob("lib/*/site-packages")
    yield from _under(more, "more")


def _under(root: Path, name: str) -> Iterator[tuple[Path, Path]]:
    for path in sorted(root.rglob("*")):
        inner = path.relative_to(root)
        if path.suffix in _SOURCES and "site-packages" not in inner.parts and path.is_file():
            yield path, name / inner
