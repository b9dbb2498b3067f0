"""What an agent's caller chose, laid over a session's settings."""

import os
from collections.abc import Sequence
from contextlib import AsyncExitStack
from typing import Any

from harness.agent.framing import choose_tools
from harness.agent.private import without_login
from harness.agent.settings import AgentOptions, Settings, left_behind
from harness.errors import UsageError
from harness.llm.adapter import ModelAdapter
from harness.llm.open import open_adapter, url_in_environment
from harness.llm.provider import ProviderAdapter
from harness.tools import Translator

STANDARD_TOOLS = ("Bash", "ViewImage", "SkillUse")


class Choices:
    """Refuses what could not work as early as it can: before a sandbox starts, or a turn is paid for."""

    def __init__(
        self,
        model: str | ModelAdapter | None,
        tools: Sequence[str | Translator] | None,
        options: AgentOptions,
    ) -> None:
        if unknown := options.keys() - AgentOptions.__optional_keys__:
            raise UsageError(f"Agent has no option named {min(unknown)}.")
        self.own_tools = [tool for tool in tools or () if not isinstance(tool, str)]
        self._model = model
        self._opened: ProviderAdapter | None = None
        self._fields: dict[str, Any] = dict(options)
        if tools is not None:
            self._fields["tools"] = _standard_names(tools)
        if files := options.get("check_files"):
            self._fields["check_files"] = {target: os.path.abspath(path) for target, path in files.items()}

    def over(self, base: Settings) -> Settings:
        chosen = base.model if self._model is None else self._model
        name = chosen if isinstance(chosen, str) else chosen.info.name
        if not name:
            raise UsageError("Name a model, as WIRE:NAME.")
        settings = base.changed(**dict.fromkeys(left_behind(base.model, name)) | self._fields, model=name)
        # Remembered like a flag, or a resume from another shell would send the history to the vendor.
        # It also gives back the login that was not stored.
        url = url_in_environment(name) if isinstance(chosen, str) else None
        if url and settings.base_url in (None, without_login(url)):
            settings = settings.changed(base_url=url)
        for path in self._fields.get("check_files", {}).values():
            if not os.path.exists(path):
                raise UsageError(f"check_files: there is no file or folder {path}.")
        choose_tools(settings, self.own_tools)
        return settings

    def open_model(self, settings: Settings, closing: AsyncExitStack) -> ModelAdapter:
        model = self._model
        if model is None or isinstance(model, str):
            model = self._opened = open_adapter(
                settings.model,
                base_url=settings.base_url,
                effort=settings.effort,
                context_window=settings.context_window,
                max_output_tokens=settings.max_output_tokens,
                load=False,
            )
            closing.push_async_callback(model.aclose)
        if settings.max_cost is not None and not model.info.priced:
            raise UsageError(
                f"The price of {settings.model} is not known, so a budget on cost could not be kept."
            )
        return model

    def load_model(self) -> None:
        """Begin to import the SDK of the model that `open_model` opened, if it opened one."""
        if self._opened is not None:
            self._opened.load()


def _standard_names(tools: Sequence[str | Translator]) -> list[str]:
    names = [tool for tool in tools if isinstance(tool, str)]
    if unknown := set(names) - set(STANDARD_TOOLS):
        raise UsageError(
            f"There is no tool {min(unknown)!r}. The standard ones are {', '.join(STANDARD_TOOLS)}."
        )
    return names
