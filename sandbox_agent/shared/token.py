"""The sandbox holds only a hash of the token, so nothing in it can drive the agent."""

import hashlib
import hmac
from collections.abc import Iterable

_HEADER = "authorization"
_SCHEME = "Bearer "


def token_hash(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()


def token_metadata(token: str) -> tuple[tuple[str, str]]:
    return ((_HEADER, _SCHEME + token),)


def carries_token(metadata: Iterable[tuple[str, str | bytes]], expected_hash: str) -> bool:
    value = dict(metadata).get(_HEADER)
    if not isinstance(value, str) or not value.startswith(_SCHEME):
        return False
    return hmac.compare_digest(token_hash(value.removeprefix(_SCHEME)), expected_hash)
