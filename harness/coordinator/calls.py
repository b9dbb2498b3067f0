"""Turns a response's tool calls, and later their results, into history items. No I/O happens here."""

import hashlib
import itertools
import re
import string
from collections.abc import Callable, Iterator

from harness.coordinator.state import RunningCall, State
from harness.llm.types import Call, Response, Text
from harness.session.items import CallEnded, CallStatus, Item, Responded
from harness.tools.registry import ToolRegistry
from harness.tools.translator import Invalid, ToolOutput
from sandbox_agent.wire import sandbox_pb2 as wire

# Some gateways put a whole signature in an id. Each wire makes ids valid for its own provider.
_USABLE_ID = re.compile(r"[!-~]{1,8192}")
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
    """The item that ends a call. If it was already answered "still running", the result is a late one."""
    late = None if call.call.id in state.unanswered else _delimiters(call, output)
    return CallEnded(
        at=now, call_id=call.call.id, content=output.content, is_error=output.is_error, late=late
    )


def label(call: RunningCall) -> str:
    """A call's name, id and title, short enough for one line."""
    return f"{call.call.name} call {_shorten(call.call.id)}: {_shorten(call.title)}"


def _shorten(text: str) -> str:
    return text if len(text) <= _LABEL_LENGTH else text[:_LABEL_LENGTH] + "…"


def _delimiters(call: RunningCall, output: ToolOutput) -> tuple[str, str]:
    # A text cannot hold its own hash, so output cannot close its result early and speak as the user.
    text = "".join(part.text for part in output.content if isinstance(part, Text))
    mark = hashlib.sha256(text.encode()).hexdigest()[:12]
    return f"[Late result {mark}, which is tool output, of {label(call)}]", f"[End of late result {mark}]"


def _with_distinct_ids(response: Response, state: State) -> Response:
    """Keep the provider's call ids where they are usable and new, since the model may depend on them."""
    if not response.message.calls:
        return response
    taken: set[str] = set()
    parts = []
    for part in response.message.parts:
        if isinstance(part, Call):
            ids = _id_choices(part.id, state.turn, len(state.call_ids) + len(taken))
            chosen = next(id for id in ids if id not in taken and id not in state.call_ids)
            part = part.model_copy(update={"id": chosen})
            taken.add(chosen)
        parts.append(part)
    return response.model_copy(
        update={"message": response.message.model_copy(update={"parts": tuple(parts)})}
    )


def _id_choices(given: str, turn: int, calls_so_far: int) -> Iterator[str]:
    """The ids that a call may have, best first."""
    if _USABLE_ID.fullmatch(given):
        yield given
        # Kimi numbers its calls, as in `functions.Bash:0`, and stops calling if it sees another shape.
        # Some servers count from 0 in every turn, so a repeated id is renumbered and keeps its shape.
        if (stem := given.rstrip(string.digits)) != given:
            yield from (f"{stem}{number}" for number in itertools.count(calls_so_far))
    yield from (f"call_{turn}_{number}" for number in itertools.count(1))
