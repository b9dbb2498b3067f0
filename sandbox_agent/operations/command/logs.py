"""Log files of commands' output inside the sandbox, each capped, and all within one budget."""

import os
from collections import deque
from contextlib import suppress

from sandbox_agent.process.users import User

BUDGET_BYTES = 256 << 20
MAX_LOGS = 1000


class LogStore:
    """Makes log files in the folder PREFIX-UID, and deletes the oldest to stay within a budget of bytes."""

    def __init__(self, prefix: str, budget: int = BUDGET_BYTES) -> None:
        self._prefix = prefix
        self._budget = budget
        self._used = 0
        self._closed: deque[LogFile] = deque()
        self._folders: set[str] = set()

    def open(self, user: User, limit: int) -> "LogFile | None":
        """Make a log of at most `limit` bytes, owned by the user. None if there is nowhere to write one."""
        folder = f"{self._prefix}-{user.uid}"
        path = f"{folder}/{os.urandom(4).hex()}.log"
        try:
            # As the user, who could otherwise aim root's writes with a link.
            with user.impersonate():
                os.makedirs(folder, 0o700, exist_ok=True)
                descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            disk = os.fstatvfs(descriptor)
        except OSError:
            return None
        self._folders.add(folder)
        # On a small /tmp, most of the room is for commands.
        self._budget = min(self._budget, disk.f_blocks * disk.f_frsize // 4 or self._budget)
        return LogFile(self, user, path, descriptor, limit)

    def reserve(self, wanted: int) -> int:
        """Return how many of these bytes may be written, after deleting old logs to make room."""
        while self._closed and self._used + wanted > self._budget:
            self._remove_oldest()
        granted = max(0, min(wanted, self._budget - self._used))
        self._used += granted
        return granted

    def add_closed(self, log: "LogFile") -> None:
        """Take note of a finished log, which may be deleted from now on."""
        self._closed.append(log)
        if len(self._closed) > MAX_LOGS:
            self._remove_oldest()

    def remove_all(self) -> None:
        """Delete all finished logs, and their folders if those are then empty."""
        while self._closed:
            self._remove_oldest()
        for folder in self._folders:
            with suppress(OSError):
                os.rmdir(folder)

    def _remove_oldest(self) -> None:
        log = self._closed.popleft()
        self._used -= log.size
        with suppress(OSError), log.user.impersonate():
            os.unlink(log.path)


class LogFile:
    """One command's log. `truncated` is set once it has met its cap, the budget or a full disk."""

    def __init__(self, logs: LogStore, user: User, path: str, descriptor: int, limit: int) -> None:
        self._logs = logs
        self._descriptor = descriptor
        self._limit = limit
        self.user = user
        self.path = path
        self.size = 0
        self.truncated = False

    def write(self, data: bytes) -> None:
        """Append as much of the data as there is room for."""
        if self.truncated:
            return
        granted = self._logs.reserve(min(len(data), self._limit - self.size))
        self.size += granted
        try:
            self.truncated = os.write(self._descriptor, data[:granted]) < len(data)
        except OSError:
            self.truncated = True

    def close(self) -> None:
        """Finish the log. Its file stays until newer logs need the room."""
        with suppress(OSError):
            os.close(self._descriptor)
        self._logs.add_closed(self)
