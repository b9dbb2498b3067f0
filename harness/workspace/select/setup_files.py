"""Tracks the files that the image, the setup command or the check wrote, which are not the agent's work.

Such a file is in no checkpoint until the agent changes it. From then on it counts like any other, and
differs from the user's folder: it is new there, or has setup's edits along with the agent's.
"""

import marshal
from collections.abc import Iterable, Set
from pathlib import Path
from typing import Self

from harness.workspace.store.layout import read_file, replace_file
from harness.workspace.store.signatures import Listing, Signature

_ABSENT: Signature = (-1, 0, 0, 0)
_CHANGED: Signature = (-2, 0, 0, 0)


class SetupFiles:
    """The signature of each such file. `untouched` are those that the agent has not changed since."""

    def __init__(self, signatures: dict[bytes, Signature]) -> None:
        self._signatures = signatures
        self._is_saved = False
        self.untouched = {path for path, signature in signatures.items() if signature != _CHANGED}

    def __bool__(self) -> bool:
        return bool(self._signatures)

    def __contains__(self, path: bytes) -> bool:
        """Whether the file began as a setup file, even if the agent has changed it since."""
        return path in self._signatures

    @classmethod
    def of(cls, listing: Listing, paths: Iterable[bytes]) -> Self:
        """Takes these paths as setup files. One that is not in the listing was deleted by setup."""
        return cls({path: listing.get(path, _ABSENT) for path in paths})

    @classmethod
    def load(cls, path: Path) -> Self:
        """Reads what `save` wrote. A missing file gives an empty set."""
        stored = read_file(path)
        return cls(marshal.loads(stored) if stored else {})

    def save(self, path: Path) -> None:
        """Writes the signatures, if they have changed since the last call."""
        if not self._is_saved:
            replace_file(path, marshal.dumps({name: tuple(each) for name, each in self._signatures.items()}))
            self._is_saved = True

    def add(self, listing: Listing, paths: Set[bytes]) -> None:
        """Takes these files, as they are listed, for setup files too."""
        self._signatures |= {path: listing.get(path, _ABSENT) for path in paths}
        self.untouched |= paths
        self._is_saved = False

    def notice(self, listing: Listing, tracked: Set[bytes]) -> None:
        """Marks the files that the agent has changed. Change times play no part: a new link moves them."""
        present = (path for path in self.untouched if path in listing or path in tracked)
        changed = {path for path in present if listing.get(path, _ABSENT)[:3] != self._signatures[path][:3]}
        if changed:
            self.untouched -= changed
            self._signatures |= dict.fromkeys(changed, _CHANGED)
            self._is_saved = False

    def carried_over(self, listing: Listing, tracked: Set[bytes], work: Set[bytes]) -> "SetupFiles":
        """The same files in another sandbox, for a checkpoint in which the agent has changed `work`."""
        signatures = {}
        for path, before in self._signatures.items():
            now = listing.get(path, _ABSENT)
            if path in work:
                signatures[path] = _CHANGED
            elif path not in tracked or (before != _CHANGED and (before == _ABSENT) == (now == _ABSENT)):
                signatures[path] = now
        return SetupFiles(signatures)
