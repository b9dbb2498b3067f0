"""farhand show."""

import time
from collections.abc import Iterator, Sequence

from farhand import terminal
from farhand.arguments import JsonEvents, SessionId, find_session
from farhand.commands.sessions import status_of
from farhand.display import words
from farhand.display.transcript import Transcript
from farhand.terminal import Line
from harness.session.events import Event, RunFinished, TurnBegan
from harness.session.summary import SessionInfo
from harness.text import one_line


async def show(session: SessionId = None, as_json: JsonEvents = False) -> None:
    """Show a session's history, with each result as the model got it, and the calls still running.

    Example:
      farhand show 3f2a | less
      farhand show --json | jq -r 'select(.type == "call_began").title'
    """
    from harness import Sessions

    info = await find_session(session)
    async with Sessions() as sessions:
        history = await sessions.events(info.id)
    if as_json:
        for event in history:
            terminal.stdout.print_json(event.model_dump(mode="json"))
    else:
        terminal.stdout.print_lines(_lines(info, history))


def _lines(info: SessionInfo, history: Sequence[Event]) -> Iterator[Line]:
    summary = info.summary
    yield [("bold", f"Session {info.id}"), f", with {summary.model}", info.folder and f", in {info.folder}"]
    transcript = Transcript(result_lines=None)
    for event in history:
        yield from transcript.read(event)
        if isinstance(event, TurnBegan):
            yield [("dim", f"\n── turn {event.turn} ──")]
        elif isinstance(event, RunFinished) and event.reason:
            yield [("yellow", event.reason)]
    yield []
    for call_id, call in transcript.running.items():
        since = words.duration(time.time() - call.began)
        yield [("cyan", "Still running: "), ("bold", one_line(call_id)), f"  {call.label}  ", ("dim", since)]
    yield [
        (
            "dim",
            f"{status_of(info)}, {words.count(summary.turns, 'turn')}, cost {words.dollars(summary.cost)}",
        )
    ]
