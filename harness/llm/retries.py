"""Decides how long to wait before retrying a request, and when to give up."""

import random
from collections import Counter
from dataclasses import dataclass
from typing import Literal

from harness.llm.errors import ModelError
from harness.llm.failures import AttemptError

FailureKind = Literal["outage", "broken reply", "bad reply", "stall"]

# An outage costs nothing to wait out: about an hour. Each broken reply is paid for: about four minutes.
# Three stalls take an hour too.
_MOST_RETRIES: dict[FailureKind, int] = {"outage": 64, "broken reply": 8, "bad reply": 3, "stall": 2}
_LONGEST_BACKOFF = 120
"""As a multiple of the first."""
_LONGEST_RETRY_AFTER = 1800
_TRUSTED_RETRY_AFTERS = 4


@dataclass(frozen=True, slots=True)
class RetryPolicy:
    """An adapter's settings for retries and timeouts."""

    retries: int | None
    """A limit for failures of all kinds together. With None, each kind has its own."""
    backoff: float
    """The first wait, in seconds."""
    idle_timeout: float
    """How many seconds an attempt may go without an event, other than a keep-alive."""


class RetryCounter:
    """Counts the failures of one request by kind, and computes its backoff."""

    def __init__(self, policy: RetryPolicy) -> None:
        self._policy = policy
        self._failures: Counter[FailureKind] = Counter()

    @property
    def idle_timeout(self) -> float:
        """The next attempt's idle timeout. It grows after a stall: some models think long in silence."""
        return self._policy.idle_timeout * (1 + min(self._failures["stall"], 2))

    def forget_outage(self) -> None:
        """Reset the count of outage failures."""
        del self._failures["outage"]

    def delay_after(self, failure: AttemptError, kind: FailureKind, reason: str) -> float:
        """Count a failure, and return the seconds to wait before the next attempt.

        Raises:
            ModelError: There is to be no further attempt. The message begins with `reason`.
        """
        self._failures[kind] += 1
        count, limit = self._failures.total(), self._policy.retries
        if self._failures[kind] > _MOST_RETRIES[kind] if limit is None else count > limit:
            raise ModelError(f"{reason} Gave up after {count} attempts; try again later.")
        # Rate limits are counted by the minute, so the waits after a 429 must soon add up to one.
        growth = (10 if failure.status == 429 else 1) * 3.0 ** min(count - 1, 10)
        backoff = self._policy.backoff * min(growth, _LONGEST_BACKOFF) * random.uniform(1, 1.25)
        if failure.retry_after is None:
            return backoff
        if failure.retry_after > _LONGEST_RETRY_AFTER:
            raise ModelError(f"{reason} It asks for a wait of {failure.retry_after:.0f} s; try again then.")
        # A server that says "in a second" all through an outage would soon use up the retries.
        return failure.retry_after if count <= _TRUSTED_RETRY_AFTERS else max(failure.retry_after, backoff)
