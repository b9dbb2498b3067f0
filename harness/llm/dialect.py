"""Chooses a server's `Dialect` (its variant of a wire format) by model name, and adjusts it on errors."""

import re
from dataclasses import replace
from typing import Any

from harness.llm import quirks
from harness.llm.failures import AttemptError
from harness.llm.quirks import Dialect
from harness.llm.types import AssistantMessage, Request

# Fields that are never left out of a request: a message part means nothing without them.
_ESSENTIAL = {
    "id",
    "type",
    "field",
    "function",
    "content",
    "summary",
    "data",
    "signature",
    "encrypted_content",
}


def initial_dialect(model: str) -> Dialect:
    """The dialect to begin with for `model`: an API format and a model name, as in "openai-chat:kimi-k2"."""
    changes: dict[str, Any] = {}
    for rule in quirks.DIALECT_RULES:
        if rule.model and re.search(rule.model, model, re.IGNORECASE):
            changes |= rule.changes
    return Dialect(**changes)


def corrected_dialect(
    dialect: Dialect, failure: AttemptError, request: Request, output_limit: int | None
) -> Dialect:
    """Return the dialect changed as `failure` asks, or unchanged.

    `output_limit` is the limit that was sent. No correction undoes another, so repeating this terminates.
    """
    if failure.status not in (400, 422):
        return dialect
    changes: dict[str, Any] = {}
    for rule in quirks.DIALECT_RULES:
        if rule.refusal and failure.mentions(rule.refusal):
            changes |= rule.changes
    if output_limit and (allowed := _allowed_output(failure)) and allowed < output_limit:
        changes["output_limit"] = allowed
    if failure.mentions(quirks.UNKNOWN_FIELD):
        named = {name for name in _optional_fields(request) if failure.mentions(rf"\b{re.escape(name)}\b")}
        changes["refused_fields"] = dialect.refused_fields | named
    return replace(dialect, **changes)


def output_share(window: int) -> int:
    """Return the output limit to ask for from a server that counts it against the context window."""
    return max(window // 4, 1)


def _allowed_output(failure: AttemptError) -> int | None:
    if limit := failure.number(quirks.NAMED_OUTPUT_LIMIT):
        return limit
    window = failure.number(quirks.NAMED_WINDOW)
    return output_share(window) if window and failure.mentions(quirks.OUTPUT_COUNTS_AGAINST_WINDOW) else None


def _optional_fields(request: Request) -> set[str]:
    names = set(quirks.OPTIONAL_FIELDS)
    for message in request.messages:
        if isinstance(message, AssistantMessage):
            for replay in filter(None, (part.replay for part in message.parts)):
                names.update(replay, [str(replay.get("field", "field"))])
    return names - _ESSENTIAL
