"""Makes the items that begin and end calls. Pure."""

import hashlib
import itertools
import re
from collections.abc import Callable, Container, Iterator

from harness.coordinator.state import RunningCall, State
from harness.llm.types import Call, Response, Text
from harness.session.items import CallEnded, CallStatus, Item, Responded
from harness.tools.registry import ToolRegistry
from harness.tools.translator import Invalid, ToolOutput
from sandbox_agent.wire import sandbox_pb2 as wire

_ID_EVERY_PROVIDER_TAKES = re.compile(r"[A-Za-z0-9_-]{1,40}")
_LABEL_LENGTH = 300


def response_items(
    state: State,
    response: Response,
    tools: ToolRegistry,
    bind: Callable[[wire.Operation], wire.Operation],
    now: float,
) -> list[Item]:
    """The response with its calls' statuses and operations, then the end of each call that has no work."""
    response = _with_distinct_ids(response, state)
    statuses: list[CallStatus] = []
    ends: list[Item] = []
    for call in response.message.calls:
        plan = Invalid("This call did not run.") if response.stop == "refusal" else tools.translate(call)
        if isinstance(plan, Invalid):
            statuses.append(CallStatus(call_id=call.id, title=tools.title(call), valid=False))
            ends.append(CallEnded(at=now, call_id=call.id, content=(Text(text=plan.reason),), is_error=True))
            continue
        operations = tuple(bind(operation).SerializeToString() for operation in plan.operations)
        statuses.append(CallStatus(call_id=call.id, title=plan.title, operations=operations, wait=plan.wait))
        if not operations:
            output = tools.format(call, [])
            ends.append(CallEnded(at=now, call_id=call.id, content=output.content, is_error=output.is_error))
    return [Responded(at=now, turn=state.turn, response=response, statuses=tuple(statuses)), *ends]


def call_end(state: State, call: RunningCall, output: ToolOutput, now: float) -> CallEnded:
    late = None if call.call.id in state.unanswered else _delimiters(call, output)
    return CallEnded(
        at=now, call_id=call.call.id, content=output.content, is_error=output.is_error, late=late
    )


def label(call: RunningCall) -> str:
    title = call.title if len(call.title) <= _LABEL_LENGTH else call.title[:_LABEL_LENGTH] + "…"
    return f"{call.call.name} call {call.call.id}: {title}"


def _delimiters(call: RunningCall, output: ToolOutput) -> tuple[str, str]:
    # A text cannot hold its own hash, so output cannot close its result early and speak as the user.
    text = "".join(part.text for part in output.content if isinstance(part, Text))
    mark = hashlib.sha256(text.encode()).hexdigest()[:12]
    return f"[Late result {mark}, which is tool output, of {label(call)}]", f"[End of late result {mark}]"


def _with_distinct_ids(response: Response, state: State) -> Response:
    """Keep the provider's call ids where they are valid and new, since it may have signed them."""
    if not response.message.calls:
        return response
    taken: set[str] = set()
    spare = _spare_ids(state.turn, state.call_ids, taken)
    parts = []
    for part in response.message.parts:
        if isinstance(part, Call):
            if (
                part.id in taken
                or part.id in state.call_ids
                or not _ID_EVERY_PROVIDER_TAKES.fullmatch(part.id)
            ):
                part = part.model_copy(update={"id": next(spare)})
            taken.add(part.id)
        parts.append(part)
    return response.model_copy(
        update={"message": response.message.model_copy(update={"parts": tuple(parts)})}
    )


def _spare_ids(turn: int, *taken: Container[str]) -> Iterator[str]:
    for number in itertools.count(1):
        if not any(f"call_{turn}_{number}" in ids for ids in taken):
            yield f"call_{turn}_{number}"
