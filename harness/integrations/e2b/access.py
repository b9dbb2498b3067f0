"""Who may do what, and how often. Every check of an owner, a token, a signature or a rate is here."""

import base64
import hashlib
import hmac
import time
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Protocol, TypeVar

from harness.integrations.e2b.errors import ApiError
from harness.integrations.e2b.records import Key, SandboxRecord
from harness.integrations.e2b.settings import MAX_OPEN_REQUESTS

TRAFFIC_HEADER = "e2b-traffic-access-token"
_MAX_BUCKETS = 10_000


class Owned(Protocol):
    """A sandbox, a template, a snapshot or a build."""

    @property
    def owner(self) -> str | None:
        """The id of its key."""


T = TypeVar("T", bound=Owned)


def visible(key: Key, things: Mapping[str, T]) -> list[T]:
    """Those of the things that belong to a key."""
    return [thing for thing in things.values() if thing.owner == key.id]


def owned(key: Key, things: Mapping[str, T], name: str, kind: str) -> T:
    """Return a key's own thing. Another's gives the same 404 as one that does not exist."""
    thing = things.get(name)
    if thing is None or thing.owner != key.id:
        raise ApiError(404, f"The {kind} {name!r} was not found")
    return thing


def check_quota(used: int, wanted: int, limit: int, kind: str) -> None:
    """Raise a 429 if `wanted` more would take a key over its limit."""
    if used + wanted > limit:
        # Clients know a full quota by these words, and wait for room.
        raise ApiError(
            429, f"This key's quota is a maximum number of concurrent {kind} of {limit}. It has {used}"
        )


def check_access_token(record: SandboxRecord, headers: Mapping[str, str]) -> None:
    """Raise a 401 unless a request for a sandbox's own API has its token."""
    if not _same(headers.get("x-access-token", ""), record.access_token):
        raise ApiError(401, "The sandbox's access token is missing or wrong")


def check_traffic_token(record: SandboxRecord, headers: Mapping[str, str]) -> None:
    """Raise a 403 unless a sandbox's ports are open, or the request has their token."""
    if not (record.plan.network.open_ports or _same(headers.get(TRAFFIC_HEADER, ""), record.traffic_token)):
        raise ApiError(403, f"This port needs the sandbox's traffic access token, in {TRAFFIC_HEADER}")


def is_signed_for(record: SandboxRecord, method: str, query: Mapping[str, str]) -> bool:
    """Whether a file's URL was signed with this sandbox's token. Raises a 401 if so, but it has expired."""
    operation = "read" if method == "GET" else "write"
    parts = [query.get("path", ""), operation, query.get("username", ""), record.access_token]
    if expiry := query.get("signature_expiration"):
        parts.append(expiry)
    digest = base64.b64encode(hashlib.sha256(":".join(parts).encode()).digest()).decode().rstrip("=")
    if not _same(query.get("signature", ""), f"v1_{digest}"):
        return False
    if expiry and not (expiry.isdecimal() and float(expiry) >= time.time()):
        raise ApiError(401, "signature is already expired")
    return True


def _same(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.encode(), secret.encode())


class Throttle:
    """Limits one kind of request, for each caller: how many a second, and how many are open at once."""

    def __init__(self, rate: int) -> None:
        self._rate = rate
        self._buckets: dict[Hashable, tuple[float, float]] = {}
        self._open = Counter[Hashable]()

    def count(self, caller: Hashable, now: float) -> None:
        """Count a request, or raise a 429."""
        burst = 2.0 * self._rate
        tokens, then = self._buckets.pop(caller, (burst, now))
        tokens = min(burst, tokens + (now - then) * self._rate)
        self._buckets[caller] = (tokens - 1 if tokens >= 1 else tokens, now)
        if len(self._buckets) > _MAX_BUCKETS:
            del self._buckets[next(iter(self._buckets))]
        if tokens < 1:
            raise ApiError(429, f"More than {self._rate} such requests a second")

    @contextmanager
    def admit(self, caller: Hashable) -> Iterator[None]:
        """Count a request, and hold a place for it during the block. Raises a 429."""
        self.count(caller, time.monotonic())
        if self._open[caller] >= MAX_OPEN_REQUESTS:
            raise ApiError(429, f"More than {MAX_OPEN_REQUESTS} requests and streams are open")
        self._open[caller] += 1
        try:
            yield
        finally:
            self._open[caller] -= 1
            if not self._open[caller]:
                del self._open[caller]
