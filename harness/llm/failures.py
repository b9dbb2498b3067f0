"""Parses a provider's error, and classifies it by `quirks.ERROR_RULES`.

Status codes alone do not tell: an overflow is a 400 known only by its text, a spent quota is a 429, and
an error in mid-stream has no status at all.
"""

import json
import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Self

from harness.llm import errors, quirks
from harness.llm.endpoint import ModelEndpoint
from harness.llm.quirks import Cure, ErrorRule

_LONGEST_TEXT = 4000
_DEEPEST_CAUSE = 4
_ERRORS: dict[Cure, type[errors.ModelError]] = {
    "drop pictures": errors.PicturesRefusedError,
    "simplify history": errors.HistoryRefusedError,
    "fix access": errors.ModelAccessError,
    "stop": errors.ModelError,
}


@dataclass(eq=False)
class AttemptError(Exception):
    """One attempt failed. The text is the server's own, so it may hold a key."""

    text: str
    status: int | None = None
    code: str = ""
    """The server's names for the error and for the parameter at fault."""
    retry_after: float | None = None
    cure: Cure | None = None
    """Set where the client knows the cure. Otherwise the rules find it."""
    advice: str = ""
    unreachable: bool = False
    """The request never got to the server."""
    web_page: bool = False
    """The body was HTML from a proxy or load balancer, so its text is not matched against the rules."""

    @classmethod
    def from_body(
        cls, body: object, status: int | None = None, headers: Mapping[str, str] | None = None
    ) -> Self:
        """Parse an error response's body, in any of the shapes that servers give it."""
        wait = _retry_after(headers or {})
        if isinstance(body, str) and re.match(r"\s*<(!doctype|html|head|body)", body, re.IGNORECASE):
            heading = re.search(r"<(?:title|h1)[^>]{0,200}>([^<]+)", body, re.IGNORECASE)
            return cls(heading[1] if heading else "it sent a web page", status, "", wait, web_page=True)
        text, codes = _read(body, _DEEPEST_CAUSE)
        for code in codes:
            named = int(code) if re.fullmatch(r"[45]\d\d", code) else quirks.STATUS_OF_CODE.get(code)
            status = status or named
        return cls(text or "no reason given", status, " ".join(codes), wait)

    def mentions(self, pattern: str) -> bool:
        """Whether the regular expression matches the error's code or text, ignoring case."""
        return self._search(pattern) is not None

    def number(self, pattern: str) -> int | None:
        """Return the number that a group of `pattern` captures in the error, if it matches."""
        found = self._search(pattern)
        return int(next(filter(None, found.groups()))) if found else None

    def describe(self, endpoint: ModelEndpoint) -> str:
        """Return a sentence about the failure for the user, with secrets removed."""
        text = endpoint.redact(self.text).rstrip(".")
        if self.unreachable:
            return f"Cannot reach the model at {endpoint}: {text}."
        return (
            f"The model at {endpoint} failed{f' with status {self.status}' if self.status else ''}: {text}."
        )

    def _search(self, pattern: str) -> re.Match[str] | None:
        words = "" if self.web_page else f"{self.code[:_LONGEST_TEXT]} {self.text[:_LONGEST_TEXT]}"
        return re.search(pattern, words, re.IGNORECASE)


def rule_for(failure: AttemptError, *, pictures: bool) -> ErrorRule:
    """Return the first rule that matches the failure. `pictures` is whether the request had any."""
    if failure.cure is None:
        for rule in quirks.ERROR_RULES:
            applies = failure.status in rule.statuses and (pictures or rule.cure != "drop pictures")
            if applies and failure.mentions(rule.words):
                return rule
    return ErrorRule(failure.cure or "wait", (), advice=failure.advice)


def final_error(
    failure: AttemptError, endpoint: ModelEndpoint, *, pictures: bool
) -> errors.ModelError | None:
    """Return the error to raise for the failure, or None if a retry may succeed."""
    rule = rule_for(failure, pictures=pictures)
    advice = rule.advice.replace("{credentials}", endpoint.credentials_hint)
    said = f"{failure.describe(endpoint)} {advice}".strip()
    if rule.cure == "shrink":
        return errors.ContextOverflowError(said, failure.number(quirks.NAMED_WINDOW))
    return _ERRORS[rule.cure](said) if rule.cure in _ERRORS else None


def _read(body: object, depth: int) -> tuple[str, list[str]]:
    """An error's text and codes, with those of the upstream error that a gateway wrapped in it."""
    if isinstance(body, str) and body.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            body = json.loads(body)
    if isinstance(body, list) and body and isinstance(body[0], dict) and "error" in body[0]:
        body = body[0]
    if not isinstance(body, dict) or not depth:
        return str(body or ""), []
    codes = [str(body[name]) for name in ("code", "type", "param") if body.get(name)]
    metadata = body.get("metadata")
    causes = [
        next(filter(None, map(body.get, ("message", "Message", "msg", "detail"))), None),
        body.get("error"),
        metadata.get("raw") if isinstance(metadata, dict) else None,
        # Xiaomi gives the reason in place of a parameter's name.
        body["param"] if " " in str(body.get("param")) else None,
    ]
    texts = []
    for text, more in (_read(cause, depth - 1) for cause in causes if cause):
        texts.append(text)
        codes += more
    return ": ".join(dict.fromkeys(texts)) or str(body or ""), codes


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
