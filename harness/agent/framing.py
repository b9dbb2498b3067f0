"""Chooses what every request opens with: the system prompt and the tools."""

import time
from collections.abc import Sequence

from harness.agent.settings import Settings
from harness.coordinator.journal import Journal
from harness.llm.adapter import ModelInfo
from harness.sandbox import Sandbox
from harness.session.items import Framed
from harness.tools import AsUser, ToolRegistry, Translator, default_tools, system_prompt


def frame(
    journal: Journal, settings: Settings, own: Sequence[Translator], model: ModelInfo, box: Sandbox
) -> ToolRegistry:
    """The frame stays as first sent, whatever a later release would word anew, unless a choice changed it."""
    state, last = journal.state, journal.state.frame
    refused = state.context.model == model.name and state.context.takes_pictures is False
    tools = choose_tools(settings, own, box.environment.shell, model.sees_images and not refused)
    names, preface = [schema.name for schema in tools.schemas], settings.system_prompt or ""
    if (
        last is not None
        and (last.model, last.preface, [schema.name for schema in last.tools]) == (model.name, preface, names)
        and all(tool.schema in last.tools for tool in own)
    ):
        return tools
    standard = system_prompt(
        box.environment,
        settings.skills if "SkillUse" in names else (),
        settings.instructions,
        network=box.spec.network,
        allowed_hosts=box.spec.allow_hosts,
        ask_hosts=bool(box.spec.ask_hosts),
        user=settings.run_as,
    )
    system = f"{preface}\n\n{standard}" if preface else standard
    journal.record(
        Framed(at=time.time(), model=model.name, system=system, tools=tools.schemas, preface=preface)
    )
    return tools


def choose_tools(
    settings: Settings, own: Sequence[Translator], shell: str = "/bin/bash", sees_images: bool = True
) -> ToolRegistry:
    """The host's own tools, and the standard ones that it named and that are of use here."""
    standard = default_tools(skills=settings.skills, shell=shell, sees_images=sees_images)
    named = [tool for tool in standard if settings.tools is None or tool.schema.name in settings.tools]
    return ToolRegistry(
        [AsUser(tool, settings.run_as) if settings.run_as else tool for tool in (*named, *own)]
    )
