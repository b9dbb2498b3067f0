"""The host's cache of build products, and the locks that let many processes build at once."""

import errno
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from harness.home import cache_folder
from harness.images.definition import content_hash
from harness.images.errors import ImageError
from harness.images.progress import OnProgress, Progress
from harness.locks import Wait, try_lock

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EEXIST)


def folder(name: str) -> Path:
    """Return a directory of the image cache, making it if need be."""
    path = cache_folder() / "images" / name
    path.mkdir(parents=True, exist_ok=True)
    return path


@contextmanager
def exclusive(name: str, progress: OnProgress) -> Iterator[None]:
    """Hold the lock `name` against all threads and processes. The kernel frees it if this one is killed."""
    with _disk_errors(), _lock_file(name).open("w") as lock:
        if not try_lock(lock.fileno()):
            progress(Progress(f"Waiting for another build of {name}"))
            wait = Wait(f"the build of {name}", lock.name)
            while not try_lock(lock.fileno()):
                time.sleep(wait.next_pause())
        yield


def is_held(name: str) -> bool:
    """Whether some thread or process is within `exclusive(name)`."""
    with suppress(OSError), _lock_file(name).open() as lock:
        return not try_lock(lock.fileno(), shared=True)
    return False


def forget_lock(name: str) -> None:
    """Remove the file of a lock that nobody will need again."""
    with suppress(OSError):
        _lock_file(name).unlink()


def _lock_file(name: str) -> Path:
    return folder("locks") / content_hash(name)


@contextmanager
def _disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        # platformdirs refuses a folder that others can write with a PermissionError that has no errno.
        if not isinstance(error, PermissionError) and error.errno not in _DISK_ERRORS:
            raise
        raise ImageError(
            f"Cannot write to Farhand's cache folder: {error}. Mend that, or move it with XDG_CACHE_HOME."
        ) from error


@contextmanager
def scratch(name: str) -> Iterator[Path]:
    """An empty folder for the holder of the lock `name`, cleared of what a killed holder left."""
    path = folder("scratch") / name
    shutil.rmtree(path, ignore_errors=True)
    path.mkdir()
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)


def product(name: str, make: Callable[[Path], Path], progress: OnProgress) -> Path:
    """The file or folder `name`. If it is missing, `make` builds it in a scratch folder and returns it."""
    path = folder("products") / name
    with exclusive(name, progress):
        if not path.exists():
            with scratch(name) as work:
                made = make(work)
                if made.is_file():
                    with made.open("rb") as file:
                        os.fsync(file.fileno())
                made.rename(path)
        path.touch()
    return path


def remove(path: Path) -> None:
    """Remove a file, link or directory, if it exists."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def remove_matching(root: Path, patterns: list[str]) -> None:
    """Remove all under `root` that matches one of the glob patterns."""
    for pattern in patterns:
        for path in list(root.glob(pattern)):
            remove(path)
