"""Sends a run's requests, records all that they cost, and stops them at the run's cap on cost."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

from harness.coordinator.decision import Allowance
from harness.coordinator.journal import Journal
from harness.llm.adapter import BilledAttempt, Delta, ModelAdapter, Retry
from harness.llm.types import Request, Response
from harness.session import items


class CostCapError(Exception):
    """No further attempt may be made. The coordinator's next decision ends the run."""


@dataclass
class CostMeter:
    """Counts what requests cost. A turn's response has its `Responded` item; all else is billed here."""

    model: ModelAdapter
    journal: Journal
    allowance: Allowance
    on_billed: Callable[[], None]
    _senders: set[asyncio.Task[object]] = field(default_factory=set)
    _unrecorded: Response | None = None

    async def complete(
        self, request: Request, purpose: items.Purpose, show: Callable[[Delta | Retry], None] = lambda _: None
    ) -> Response:
        """Get a response. After one for a turn, the caller must call `settle`.

        Raises `CostCapError` in place of an attempt that would begin past the cap. The calling task is
        cancelled if another request reaches the cap meanwhile.
        """

        def progress(report: Delta | Retry | BilledAttempt) -> None:
            if isinstance(report, BilledAttempt):
                self._bill(report, purpose)
                self._stop_others_at_cap()
                return
            if isinstance(report, Retry):
                self._check_cap()
            show(report)

        self._check_cap()
        sender = asyncio.current_task()
        assert sender is not None
        self._senders.add(sender)
        try:
            response = await self.model.complete(request, progress)
        finally:
            self._senders.remove(sender)
        if purpose == "turn":
            self._unrecorded = response
        else:
            self._bill(response, purpose)
        self._stop_others_at_cap()
        return response

    def settle(self, *, recorded: bool) -> None:
        """Close a turn's request. A response that came but was not recorded is billed."""
        response, self._unrecorded = self._unrecorded, None
        if response is not None and not recorded:
            self._bill(response, "turn")

    def _bill(self, paid: Response | BilledAttempt, purpose: items.Purpose) -> None:
        now = self.journal.clock()
        self.journal.record(items.CostRecorded(at=now, purpose=purpose, usage=paid.usage, cost=paid.cost))
        self.on_billed()

    def _at_cap(self) -> bool:
        spent = self.journal.state.spent
        if (response := self._unrecorded) is not None:
            spent = spent.plus(response.usage, response.cost, turns=1)
        return self.allowance.cost_used_up(spent)

    def _check_cap(self) -> None:
        if self._at_cap():
            raise CostCapError

    def _stop_others_at_cap(self) -> None:
        # One that waits to retry would otherwise begin its next attempt unasked.
        if self._at_cap():
            for sender in self._senders - {asyncio.current_task()}:
                sender.cancel()
