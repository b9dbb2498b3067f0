"""Reads a project's AGENTS.md."""

import os
from dataclasses import dataclass
from pathlib import Path

from harness.skills.files import read_text, resolve_within, warn_on_failure
from harness.skills.skill import FileWarning

FILE = "AGENTS.md"
MAX_BYTES = 64 << 10


@dataclass(frozen=True, slots=True)
class Instructions:
    """The text of a project's AGENTS.md, and any warnings from reading it."""

    text: str
    """Empty if there are none."""
    warnings: tuple[FileWarning, ...]


def read_instructions(project: Path) -> Instructions:
    """Read the AGENTS.md at the top of `project`. A file that cannot be used gives only a warning."""
    project = Path(os.path.realpath(project))
    path = project / FILE
    text = ""
    warnings: list[FileWarning] = []
    if os.path.lexists(path):
        with warn_on_failure(path, warnings):
            text, whole = read_text(resolve_within(path, [project]), MAX_BYTES)
            if not whole:
                text += f"\n[{FILE} is cut here. Read the rest in the file.]"
                warnings.append(
                    FileWarning(str(path), f"only its first {MAX_BYTES >> 10} KiB are in the prompt.")
                )
    return Instructions(text.strip(), tuple(warnings))
