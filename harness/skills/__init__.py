"""What a project and its user have written for the model: skills and AGENTS.md."""

from harness.skills.skill import Skill

__all__ = ["Skill"]
