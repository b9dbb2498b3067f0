"""Reads the container's memory limit and usage, under cgroup v1 or v2."""

_NO_LIMIT = 1 << 60
# As v2 names them, then v1. The page cache is left out, since the kernel takes that back by itself.
_UNRECLAIMABLE = (b"anon", b"shmem", b"pagetables", b"kernel_stack", b"slab_unreclaimable", b"sock", b"rss")


class CgroupMemory:
    """The memory controller of the cgroup that is mounted at `root`."""

    def __init__(self, root: str) -> None:
        limit = (
            read_kernel_file(f"{root}/memory.max") or read_kernel_file(f"{root}/memory/memory.limit_in_bytes")
        ).strip()
        self.limit = int(limit) if limit.isdigit() and int(limit) < _NO_LIMIT else 0
        """Zero if there is none."""
        is_v2 = bool(read_kernel_file(f"{root}/memory.stat"))
        self._stat = f"{root}/memory.stat" if is_v2 else f"{root}/memory/memory.stat"
        self._v1_kernel = None if is_v2 else f"{root}/memory/memory.kmem.usage_in_bytes"

    def held(self) -> int:
        """The bytes that the kernel could get back only by killing a process."""
        words = read_kernel_file(self._stat).split()
        held = sum(int(words[words.index(name) + 1]) for name in _UNRECLAIMABLE if name in words)
        if self._v1_kernel:
            # v1 counts page tables together with caches, which can be far larger, so the sum is capped.
            held += min(int(read_kernel_file(self._v1_kernel) or 0), self.limit // 32)
        return held


def read_kernel_file(path: str) -> bytes:
    """Return the content of a file under /proc or /sys, or b"" if it cannot be read."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""
