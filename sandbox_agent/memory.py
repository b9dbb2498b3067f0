"""The container's limit on memory and how much of it is held, under cgroup v1 or v2."""

_NO_LIMIT = 1 << 60
# As v2 names them, then v1. The page cache is left out, since the kernel takes that back by itself.
_UNRECLAIMABLE = (b"anon", b"shmem", b"pagetables", b"kernel_stack", b"rss")


class Memory:
    def __init__(self, root: str) -> None:
        limit = (read(f"{root}/memory.max") or read(f"{root}/memory/memory.limit_in_bytes")).strip()
        self.limit = int(limit) if limit.isdigit() and int(limit) < _NO_LIMIT else 0
        """Zero if there is none."""
        self._stat = f"{root}/memory.stat" if read(f"{root}/memory.stat") else f"{root}/memory/memory.stat"

    def held(self) -> int:
        words = read(self._stat).split()
        return sum(int(words[words.index(name) + 1]) for name in _UNRECLAIMABLE if name in words)


def read(path: str) -> bytes:
    """One of the kernel's files; nothing if it is missing."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""
