"""The root of Farhand's errors. Each part of the library derives its own from it."""


class HarnessError(Exception):
    """Something went wrong. The message says what happened and what to do."""

    retry_safe: bool = False
    """Whether making the same call again is sure to do no work twice."""


class UsageError(HarnessError, ValueError):
    """An argument or a setting is wrong. Nothing was done."""

    retry_safe = True
