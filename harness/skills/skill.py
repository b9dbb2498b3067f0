"""A skill, as a session remembers it."""

from harness.llm.types import Frozen

SKILL_FILE = "SKILL.md"
SANDBOX_FOLDER = "/tmp/farhand-skills"
"""Outside the workspace, so in no diff; and under /tmp, which is writable even with a read-only root."""


class Skill(Frozen):
    name: str
    description: str
    source: str
    """Its folder on the host."""
    path: str
    """Its folder in the sandbox."""
