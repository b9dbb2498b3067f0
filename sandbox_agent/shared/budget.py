"""A limit on the bytes that several buffers hold together."""


class ByteBudget:
    """A count of bytes in use, and its limit. Holders subtract from `used` what they release."""

    __slots__ = ("limit", "used")

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0

    def take(self, count: int) -> bool:
        """Add to `used` if that stays within the limit, and say whether it did."""
        if fits := self.used + count <= self.limit:
            self.used += count
        return fits
