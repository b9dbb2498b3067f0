"""Hashes, sends and checks the bearer token that a host presents to the agent.

The sandbox holds only the hash, so nothing in it can drive the agent.
"""

import hashlib
import hmac
from collections.abc import Iterable

_HEADER = "authorization"
_SCHEME = "Bearer "


def token_hash(token: str) -> str:
    """The token's SHA-256, in hexadecimal."""
    return hashlib.sha256(token.encode()).hexdigest()


def token_metadata(token: str) -> tuple[tuple[str, str]]:
    """The gRPC metadata that presents a token."""
    return ((_HEADER, _SCHEME + token),)


def carries_token(metadata: Iterable[tuple[str, str | bytes]], expected_hash: str) -> bool:
    """Whether a call's metadata presents the token that has this hash."""
    value = dict(metadata).get(_HEADER)
    if not isinstance(value, str) or not value.startswith(_SCHEME):
        return False
    return hmac.compare_digest(token_hash(value.removeprefix(_SCHEME)), expected_hash)
