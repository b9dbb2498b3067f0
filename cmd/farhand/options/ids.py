"""Resolves a shortened id of a session, a sandbox or a call."""

from collections.abc import Collection

from harness.errors import UsageError

_MOST_CHOICES = 8


def by_prefix(prefix: str, ids: Collection[str], what: str) -> str | None:
    """The id that equals `prefix`, or else the only one that begins with it. None if there is none.

    Raises UsageError, which calls the thing `what`, if the prefix is empty or fits several.
    """
    if not prefix:
        raise UsageError(f"The {what}'s id is empty.")
    matches = [prefix] if prefix in ids else [each for each in ids if each.startswith(prefix)]
    if len(matches) > 1:
        shown = ", ".join(matches[:_MOST_CHOICES]) + (", …" if len(matches) > _MOST_CHOICES else "")
        raise UsageError(f"{prefix!r} could be more than one {what}: {shown}.")
    return matches[0] if matches else None
