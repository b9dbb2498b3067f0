"""The `Skill` record that a session stores, and the warning for a file that was skipped."""

from dataclasses import dataclass

from harness.llm.types import Frozen
from harness.text import one_line

SKILL_FILE = "SKILL.md"


class Skill(Frozen):
    """A folder of instructions that the model can load. The prompt lists its name and description."""

    name: str
    description: str
    source: str
    """Its folder on the host."""
    path: str
    """Its folder in the sandbox."""
    roots: tuple[str, ...] = ()
    """The host folders that its links may lead into. If there are none, its own."""


@dataclass(frozen=True, slots=True)
class FileWarning:
    """Tells the user of a file that was skipped or cut. Its `str` is safe to print on a terminal."""

    path: str
    problem: str

    def __str__(self) -> str:
        return one_line(f"{self.path}: {self.problem}", 1000)
