"""The base classes of Farhand's errors, and the advice that their messages give."""

from collections.abc import Callable

_advisor: Callable[..., str | None] | None = None


class HarnessError(Exception):
    """The base of every error that Farhand raises. Its message says what happened and what to do."""

    retry_safe: bool = False
    """Whether making the same call again is sure to do no work twice."""


class UsageError(HarnessError, ValueError):
    """An argument or a setting is wrong. Nothing was done."""

    retry_safe = True


def advice(key: str, text: str, /, **values: object) -> str:
    """The part of a message that names an option or a call, as the user of this program would write it.

    The words are chosen when the message is made, since it may then be wrapped, logged or stored as text.

    Args:
        key: Names the advice, for the function given to `set_advisor`.
        text: The advice in the library's terms. It is returned unless an advisor has other words.
        values: What an advisor needs to word it.
    """
    return (_advisor and _advisor(key, **values)) or text


def set_advisor(advisor: Callable[..., str | None] | None) -> None:
    """Have `advisor(key, **values)` word all advice in this process. The command line names its flags so."""
    global _advisor
    _advisor = advisor
