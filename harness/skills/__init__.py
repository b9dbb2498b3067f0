"""What a project and its user have written for the model: skills and AGENTS.md."""

from importlib import import_module
from typing import TYPE_CHECKING

from harness.skills.skill import FileWarning, Skill

if TYPE_CHECKING:
    from harness.skills.discovery import FoundSkills, find_skills
    from harness.skills.install import install_skills
    from harness.skills.instructions import Instructions, read_instructions

__all__ = [
    "FileWarning",
    "FoundSkills",
    "Instructions",
    "Skill",
    "find_skills",
    "install_skills",
    "read_instructions",
]

# The pure translators need only `Skill`, and should not load the code that reads disks and fills sandboxes.
_MODULES = {
    "FoundSkills": "discovery",
    "find_skills": "discovery",
    "install_skills": "install",
    "Instructions": "instructions",
    "read_instructions": "instructions",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
