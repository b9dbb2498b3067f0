"""`farhand show`: prints a session's history as text, JSON or HTML."""

import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer

import harness
from farhand.commands.sessions import status_of
from farhand.display import changes, terminal, words
from farhand.display.terminal import Line
from farhand.display.transcript import TranscriptRenderer
from farhand.options.arguments import JsonEvents, SessionId, find_session
from harness.concurrency import in_thread
from harness.errors import UsageError
from harness.session.events import Event, RunFinished, TurnBegan
from harness.session.summary import SessionInfo
from harness.text import one_line


async def show(
    session: SessionId = None,
    as_json: JsonEvents = False,
    html: Annotated[
        str | None,
        typer.Option(
            metavar="FILE", help="Write one page, with pictures, diffs and a timeline. - is stdout."
        ),
    ] = None,
) -> None:
    """Show a session's history, with each result as the model got it, and the calls still running.

    Example:
      farhand show 3f2a | less
      farhand show 3f2a --html session.html
      farhand show --json | jq -r 'select(.type == "call_began").title'
    """
    from harness.agent.outcome import other_work_json

    if as_json and html is not None:
        raise UsageError("--json and --html exclude each other.")
    info = await find_session(session)
    if html is not None:
        await _write_page(info, html)
        return
    async with harness.Sessions() as sessions:
        history = await sessions.events(info.id)
        try:
            workspace = await sessions.workspace(info.id)
            refs, left_behind = (workspace.commits(), workspace.left_behind()) if workspace else ([], [])
        except harness.workspace.WorkspaceError as error:
            terminal.warn(f"The session's commits cannot be shown. {error}")
            refs, left_behind = [], []
    if as_json:
        for event in history:
            terminal.stdout.print_json(event.model_dump(mode="json"))
        if refs or left_behind:
            line = {"version": 1, "at": info.summary.updated, "type": "other_work"}
            terminal.stdout.print_json(line | other_work_json(refs, left_behind))
    else:
        terminal.stdout.print_lines(_lines(info, history, changes.other_work(info.id, refs, left_behind)))


async def _write_page(info: SessionInfo, destination: str) -> None:
    from farhand.page.diffs import Diffs, read_diffs
    from farhand.page.render import render

    async with harness.Sessions() as sessions:
        history = await sessions.store.read(info.id)
        try:
            workspace = await sessions.workspace(info.id)
            diffs = await in_thread(read_diffs, workspace, history) if workspace else Diffs()
        except harness.workspace.WorkspaceError as error:
            terminal.warn(f"The page has no diffs. {error}")
            diffs = Diffs(problem=str(error))
    page = render(info, status_of(info), history, diffs).encode()
    if destination == "-":
        terminal.stdout.write_bytes(page)
    else:
        Path(destination).write_bytes(page)
        terminal.note(f"Wrote {destination}.")


def _lines(info: SessionInfo, history: Sequence[Event], other_work: Iterable[Line]) -> Iterator[Line]:
    summary = info.summary
    yield [("bold", f"Session {info.id}"), f", with {summary.model}", info.folder and f", in {info.folder}"]
    transcript = TranscriptRenderer(result_lines=None)
    for event in history:
        yield from transcript.read(event)
        if isinstance(event, TurnBegan):
            yield [("dim", f"\n── turn {event.turn} ──")]
        elif isinstance(event, RunFinished) and event.reason:
            yield [("yellow", event.reason)]
    yield []
    yield from other_work
    for call_id, call in transcript.running.items():
        since = words.duration(time.time() - call.began)
        yield [("cyan", "Still running: "), ("bold", one_line(call_id)), f"  {call.label}  ", ("dim", since)]
    turns, cost = words.count(summary.turns, "turn"), words.dollars(summary.cost)
    yield [("dim", f"{status_of(info)}, {turns}, cost {cost}")]
