"""Turns a session's history into Harbor's trajectory format, ATIF. No I/O happens here."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, Literal

import harbor.models.trajectories as atif
from pydantic_core import from_json

from harness.coordinator.state import State
from harness.llm.types import Call, Content, Text, Thinking
from harness.session import items
from harness.session.inputs import Crash, Say


def trajectory(
    history: Sequence[items.Item], session_id: str | None, version: str, model: str | None
) -> tuple[atif.Trajectory, dict[str, bytes]]:
    """The history in ATIF, and the pictures that it names, which belong in the same folder."""
    steps = _Steps()
    # A message may be accepted before the system prompt is chosen, but the model reads it after.
    frame = next((item for item in history if isinstance(item, items.Framed)), None)
    if frame:
        steps.add(history[0], "system", frame.system)
    for item in history:
        steps.take(item)
    tools = [{"type": "function", "function": tool.model_dump()} for tool in (frame.tools if frame else ())]
    spent = State.of(history).spent
    end = next((item for item in reversed(history) if isinstance(item, items.RunEnded)), None)
    record = atif.Trajectory(
        session_id=session_id,
        agent=atif.Agent(name="farhand", version=version, model_name=model, tool_definitions=tools),
        steps=steps.steps,
        final_metrics=atif.FinalMetrics(
            total_prompt_tokens=spent.input_tokens,
            total_cached_tokens=spent.cached_tokens,
            total_completion_tokens=spent.output_tokens,
            total_cost_usd=spent.cost,
            total_steps=len(steps.steps),
        ),
        extra=end.model_dump(include={"status", "reason"}) if end else None,
    )
    return record, steps.pictures


class _Steps:
    """A call's observation is the answer that the model got. A late result is a step of its own."""

    def __init__(self) -> None:
        self.steps: list[atif.Step] = []
        self.pictures: dict[str, bytes] = {}
        self._callers: dict[str, atif.Step] = {}

    def add(
        self, item: items.Item, source: Literal["system", "user", "agent"], message: Any, **fields: Any
    ) -> atif.Step:
        time = datetime.fromtimestamp(item.at, UTC).isoformat()
        step = atif.Step(
            step_id=len(self.steps) + 1, timestamp=time, source=source, message=message, **fields
        )
        self.steps.append(step)
        return step

    def take(self, item: items.Item) -> None:
        match item:
            case items.Accepted(input=Say(text=text)):
                self.add(item, "user", text)
            case items.Accepted(input=Crash(text=text)) if text:
                self.add(item, "system", text)
            case items.TurnStarted():
                for call_id, content in item.still_running.items():
                    self._answer(call_id, content, {"still_running": True})
                if item.note:
                    self.add(item, "system", item.note)
            case items.Responded():
                self._respond(item)
            case items.CallEnded(late=None):
                self._answer(item.call_id, item.content, {"is_error": item.is_error})
            case items.CallEnded(late=(opening, closing)):
                message = self._content([Text(text=opening), *item.content, Text(text=closing)])
                self.add(item, "system", message, extra={"call_id": item.call_id, "is_error": item.is_error})
            case items.ContextReset():
                report = [change.model_dump() for change in item.report]
                self.add(
                    item, "system", "The context was reset.", extra={"cause": item.cause, "report": report}
                )

    def _respond(self, item: items.Responded) -> None:
        message, usage = item.response.message, item.response.usage
        thinking = "\n".join(part.text for part in message.parts if isinstance(part, Thinking))
        step = self.add(
            item,
            "agent",
            message.text,
            reasoning_content=thinking or None,
            tool_calls=[_call(call) for call in message.calls] or None,
            llm_call_count=1,
            metrics=atif.Metrics(
                prompt_tokens=usage.input_tokens,
                cached_tokens=usage.cache_read_tokens,
                completion_tokens=usage.output_tokens,
                cost_usd=item.response.cost,
            ),
        )
        self._callers |= dict.fromkeys((call.id for call in message.calls), step)

    def _answer(self, call_id: str, content: Sequence[Content], extra: dict[str, bool]) -> None:
        step = self._callers[call_id]
        step.observation = step.observation or atif.Observation(results=[])
        result = atif.ObservationResult(source_call_id=call_id, content=self._content(content), extra=extra)
        step.observation.results.append(result)

    def _content(self, content: Sequence[Content]) -> str | list[atif.ContentPart]:
        texts = [part.text for part in content if isinstance(part, Text)]
        return "\n".join(texts) if len(texts) == len(content) else [self._part(part) for part in content]

    def _part(self, part: Content) -> atif.ContentPart:
        if isinstance(part, Text):
            return atif.ContentPart(type="text", text=part.text)
        name = f"picture-{len(self.pictures) + 1}.{part.media_type.removeprefix('image/')}"
        source = atif.ImageSource.model_validate({"media_type": part.media_type, "path": name})
        self.pictures[name] = part.data
        return atif.ContentPart(type="image", source=source)


def _call(call: Call) -> atif.ToolCall:
    """ATIF's arguments are an object, and a model's need not be."""
    try:
        arguments = from_json(call.arguments, allow_inf_nan=False)
    except ValueError:
        arguments = None
    if isinstance(arguments, dict):
        return atif.ToolCall(tool_call_id=call.id, function_name=call.name, arguments=arguments)
    extra = {"raw_arguments": call.arguments}
    return atif.ToolCall(tool_call_id=call.id, function_name=call.name, arguments={}, extra=extra)
