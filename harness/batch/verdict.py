"""Derives a task's status from an outcome, and its remaining budget from its history. No I/O."""

from collections.abc import Sequence

from harness.agent.outcome import Outcome
from harness.agent.settings import AgentOptions
from harness.batch.results import Status
from harness.coordinator.decision import Allowance, Budget
from harness.coordinator.state import Spent, State
from harness.llm.errors import ContextOverflowError
from harness.session.items import Item, RunEnded

NO_TIME = 1e-9
"""A budget that allows no request, and still lets the check run."""


def status_of(outcome: Outcome) -> Status:
    """The status of a task whose run ended so. A fault of the machinery is "error", never "failed"."""
    if outcome.check and outcome.check.passed:
        return "passed"
    if outcome.check and outcome.check.fault:
        return "error"
    if outcome.status == "out_of_budget" or isinstance(outcome.error, ContextOverflowError):
        return "out_of_budget"
    if outcome.error is not None:
        return "error"
    # A run that fails with no error is the model's doing: it refused, or said nothing.
    return "failed" if outcome.check or outcome.status == "failed" else "finished"


def budget_left(options: AgentOptions, history: Sequence[Item]) -> AgentOptions:
    """The budget options for a task's next run: its own, less what its earlier runs used.

    An agent's budget begins again with each run, but a task's must last through all of them.
    """
    state, seconds, ran_out = State(), 0.0, False
    for item in history:
        if isinstance(item, RunEnded):
            seconds += state.seconds_run
            ran_out |= item.status == "out_of_budget"
        state.apply(item)
    spent, left = state.spent_by_ended_runs, AgentOptions()
    if turns := options.get("max_turns"):
        ran_out |= spent.turns >= turns
        left["max_turns"] = max(turns - spent.turns, 1)
    if cost := options.get("max_cost"):
        ran_out |= spent.priced_cost >= cost
        left["max_cost"] = cost - spent.priced_cost if spent.priced_cost < cost else cost
    if (time := options.get("max_time")) or ran_out:
        left["max_time"] = max(time - seconds, NO_TIME) if time and not ran_out else NO_TIME
    return left


def budget_reason(options: AgentOptions, spent: Spent) -> str:
    """Say which of the task's budgets ran out. The agent would name only what its last run had left."""
    whole = Allowance(Budget(options.get("max_turns"), options.get("max_cost")), Spent())
    seconds = options.get("max_time")
    return whole.used_up(spent) or f"The budget{f' of {seconds:g} seconds' if seconds else ''} ran out."
