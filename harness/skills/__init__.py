"""What a project and its user have written for the model: skills and AGENTS.md."""

from typing import TYPE_CHECKING

from harness.lazy import exporter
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

if not TYPE_CHECKING:
    __getattr__ = exporter(__name__, _MODULES)
