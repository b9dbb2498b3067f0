"""A skill, as a session remembers it, and what can be wrong with one."""

from dataclasses import dataclass

from harness.llm.types import Frozen
from harness.text import one_line

SKILL_FILE = "SKILL.md"


class Skill(Frozen):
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
    """Something that was passed over or cut, for the user to see. Its `str` is safe on a terminal."""

    path: str
    problem: str

    def __str__(self) -> str:
        return one_line(f"{self.path}: {self.problem}", 1000)
