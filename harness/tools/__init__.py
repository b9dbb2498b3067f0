"""The tools that a model can call. Each translates a call into sandbox operations, and does no I/O."""

from harness.tools.as_user import AsUser
from harness.tools.base import Parameters, Tool
from harness.tools.bash import Bash
from harness.tools.host import HostTool
from harness.tools.output import command_output, text_output, unfinished_output
from harness.tools.prompt import system_prompt
from harness.tools.registry import ToolRegistry, default_tools
from harness.tools.skill_use import SkillUse
from harness.tools.translator import Invalid, Plan, ToolOutput, Translator
from harness.tools.view_image import ViewImage

__all__ = [
    "AsUser",
    "Bash",
    "HostTool",
    "Invalid",
    "Parameters",
    "Plan",
    "SkillUse",
    "Tool",
    "ToolOutput",
    "ToolRegistry",
    "Translator",
    "ViewImage",
    "command_output",
    "default_tools",
    "system_prompt",
    "text_output",
    "unfinished_output",
]
