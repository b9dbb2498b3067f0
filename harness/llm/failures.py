"""Sorts the ways an attempt can fail by what to do next.

Status codes alone do not tell: an overflow is a 400 known only by its text, a spent quota is a 429, and
an error in mid-stream has no status at all.
"""

import math
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Self

from harness.llm.endpoint import Endpoint
from harness.llm.errors import (
    ContextOverflowError,
    HistoryRefusedError,
    ModelAccessError,
    ModelError,
    PicturesRefusedError,
)

_STATUS_OF_CODE = {
    "invalid_request_error": 400,
    "invalid_prompt": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
}
_OVERFLOW = (
    r"context[ _](length|window|size|limit)|(prompt|input) is too long|maximum (prompt|model) length"
    r"|input token count|exceeded model token limit|string_above_max_length"
)
_WINDOW = r"(?:maximum \w+ length is |context size \(|\d (?:tokens )?> )(\d+)"
_QUOTA = r"insufficient_quota|credit balance|spend(ing)?[ _]limit|usage[ _]limits?\b|billing_hard_limit"
_PICTURES = r"image|\bvision|multi-?modal"
_HISTORY = (
    r"\bmessages?\b|\binput\b|\bitem\b|signature|thinking.? block|encrypted|reasoning_content"
    r"|tool[ _](use|call|result)|function[ _]call|\broles?\b"
)


@dataclass(eq=False)
class AttemptError(Exception):
    """One attempt failed. The text is the server's own, so it may hold a key."""

    text: str
    status: int | None = None
    code: str = ""
    """The server's names for the error and for the parameter at fault."""
    retry_after: float | None = None
    unreachable: bool = False

    @classmethod
    def of(cls, body: object, status: int | None = None, headers: Mapping[str, str] | None = None) -> Self:
        """Read an error's body, in any of the shapes that servers give it."""
        if isinstance(body, list) and body:
            body = body[0]
        if isinstance(body, dict):
            body = body.get("error") or body
        fields = body if isinstance(body, dict) else {"message": body or "no reason given"}
        codes = [str(fields[name]) for name in ("code", "type", "param") if fields.get(name)]
        for code in codes:
            status = status or (int(code) if re.fullmatch(r"[45]\d\d", code) else _STATUS_OF_CODE.get(code))
        text = str(fields.get("message") or fields.get("detail") or fields)
        return cls(text, status, " ".join(codes), _retry_after(headers or {}))

    def mentions(self, pattern: str) -> bool:
        return re.search(pattern, f"{self.code} {self.text[:2000]}", re.IGNORECASE) is not None

    def describe(self, endpoint: Endpoint) -> str:
        text = endpoint.quote(self.text).rstrip(".")
        if self.unreachable:
            return f"Cannot reach the model at {endpoint}: {text}."
        return (
            f"The model at {endpoint} failed{f' with status {self.status}' if self.status else ''}: {text}."
        )


def verdict(failure: AttemptError, endpoint: Endpoint, *, pictures: bool) -> ModelError | None:
    """The error to raise, or None if the same request may yet succeed."""
    status, said = failure.status, failure.describe(endpoint)
    if failure.unreachable:
        return None
    if status == 402 or failure.mentions(_QUOTA):
        return ModelAccessError(f"{said} Check the account's credit and limits.")
    if status in (401, 403):
        return ModelAccessError(f"{said} Check the key in {endpoint.key_variable}.")
    if status == 429:
        # A request above the whole allowance for a minute never gets through, however long it waits.
        return ContextOverflowError(said) if failure.mentions("request too large") else None
    if status == 413 or failure.mentions(_OVERFLOW):
        window = re.search(_WINDOW, failure.text[:2000])
        return ContextOverflowError(said, int(window[1]) if window else None)
    if pictures and failure.mentions(_PICTURES):
        return PicturesRefusedError(said)
    if failure.mentions("model_not_found") or (status in (404, 405) and not failure.mentions(r"\bitem\b")):
        return ModelAccessError(f"{said} Check the model's name, the wire and the base URL.")
    if status == 500 and failure.mentions("parse tool call|jinja"):
        # llama.cpp takes the blame for a history that its chat template cannot render.
        return HistoryRefusedError(said)
    if status is None or status in (408, 409) or status >= 500:
        return None
    return HistoryRefusedError(said) if failure.mentions(_HISTORY) else ModelError(said)


def _retry_after(headers: Mapping[str, str]) -> float | None:
    try:
        if "retry-after-ms" in headers:
            seconds = float(headers["retry-after-ms"]) / 1000
        elif ":" in headers["retry-after"]:
            seconds = parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time()
        else:
            seconds = float(headers["retry-after"])
    except (KeyError, ValueError):
        return None
    return max(seconds, 0) if math.isfinite(seconds) else None
