"""Runs an agent once for `run`, `resume` and `demo`, and reports the outcome."""

import asyncio

from farhand import status
from farhand.display import applying, ending, terminal, words
from farhand.display.session import SessionDisplay
from harness import Agent, HarnessError, Outcome, Sessions
from harness.agent.outcome import is_stale


async def run_agent(
    agent: Agent, display: SessionDisplay, prompt: str | None, *, resumable: bool = True
) -> Outcome:
    """Run the agent while `display` shows its events, and return the outcome.

    A run that is cancelled after it has begun returns a "stopped" outcome, and raises nothing.
    """
    with display:
        running = asyncio.create_task(agent.run(prompt))
        try:
            return await asyncio.shield(running)
        except asyncio.CancelledError:
            how = (
                f" To go on later: farhand resume {agent.session}" if display.has_begun and resumable else ""
            )
            terminal.note(f"Stopping. Another Ctrl-C leaves at once.{how}")
            running.cancel()
        try:
            return await running
        except asyncio.CancelledError:
            if not display.has_begun:
                raise
    async with Sessions() as sessions:
        state = await sessions.state(agent.session)
        workspace = await sessions.workspace(agent.session)
    reason = "The run was interrupted."
    return Outcome(
        agent.session, "stopped", reason, "", state.spent, workspace=workspace, stale=is_stale(state)
    )


def finish(outcome: Outcome, *, apply: bool, as_json: bool, then: str | None = None) -> int:
    """Report the outcome, apply it if that was asked for and it is a success, and give the exit status."""
    out = terminal.stderr if as_json else terminal.stdout
    code, applied = ending.exit_status(outcome), None
    out.print_lines(ending.summary(outcome))
    if outcome.reason:
        (terminal.error if outcome.status == "failed" else terminal.warn)(outcome.reason)
    if apply and outcome.workspace and outcome.workspace.has_unapplied_files():
        if code != status.FINISHED:
            terminal.warn("Nothing was applied, since the run did not succeed.")
        else:
            try:
                applied = outcome.workspace.apply(outcome.checkpoint)
            except HarnessError as error:
                terminal.error(str(error))
                code = status.FAILED
            else:
                out.print(f"Applied {words.count(len(applied), 'file')} to {outcome.workspace.spec.source}.")
                out.print_lines(applying.undo_hint(outcome.session, applied))
    out.print("Next: ", ("bold", then or ending.next_step(outcome)))
    if as_json:
        terminal.stdout.print_json(ending.outcome_event(outcome, code, applied))
    return code
