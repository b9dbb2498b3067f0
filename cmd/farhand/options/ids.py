"""An id may be shortened to any start of it that no other id has."""

from collections.abc import Collection

from harness.errors import UsageError

_MOST_CHOICES = 8


def by_prefix(prefix: str, ids: Collection[str], what: str) -> str | None:
    """The one id that is, or else begins with, `prefix`."""
    if not prefix:
        raise UsageError(f"The {what}'s id is empty.")
    matches = [prefix] if prefix in ids else [each for each in ids if each.startswith(prefix)]
    if len(matches) > 1:
        shown = ", ".join(matches[:_MOST_CHOICES]) + (", …" if len(matches) > _MOST_CHOICES else "")
        raise UsageError(f"{prefix!r} could be more than one {what}: {shown}.")
    return matches[0] if matches else None
