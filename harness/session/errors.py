"""What can go wrong with a stored session. None of these harms what is stored."""

from harness.errors import HarnessError


class StoreError(HarnessError):
    """The store could not be read or written: it is damaged, or the disk is full."""


class StoreFullError(StoreError):
    """The store's disk has no room for a write."""


class UnknownFormatError(StoreError):
    """The store, or an item in it, was written by a newer Farhand."""


class SessionNotFoundError(HarnessError):
    """The store has no session with this id."""

    retry_safe = True


class SessionExistsError(HarnessError):
    """The store already has a session with this id."""

    retry_safe = True


class SessionBusyError(HarnessError):
    """The session already has a writer."""

    retry_safe = True
