"""How providers and models differ from their wire format: tables only, with the reason for each row.

To support another provider's quirk, add a row here. Every pattern is a regular expression, searched for
without regard to case.
"""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Literal

# Models

TEXT_ONLY = r"gpt-3\.5|gpt-oss|\bo[13]-mini|deepseek-(chat|reasoner|coder|r1|v3)|qwen[\d.]*-coder|codestral"
"""The price data says nothing of pictures. Any other text-only model is found out when it refuses one."""

CLOSED_MODELS = r"claude-|gpt-\d|o\d(-|$)|gemini-"
"""Nobody hosts these for themselves, so an unknown server that offers one is a gateway to its maker."""

BEFORE_ADAPTIVE_THINKING = r"claude-(3|\w+-4([-.]([015]\b|2025)|@|$))"
"""These refuse `"thinking": {"type": "adaptive"}`."""

OUTPUT_LIMITS = (
    (r"claude-3-(haiku|sonnet|opus)", 4096),
    (r"claude-3[-.]5", 8192),
    (r"claude-opus-4([-.]([01]\b|2025)|@|$)", 32_000),
    (r"claude-(3[-.]7|\w+-4([-.]([05]\b|2025)|@|$))", 64_000),
    (r"claude-", 128_000),
    (r"", 32_000),
)
"""Messages demands an output limit, and the price data has none. The first match counts."""

# Streams

KEEP_ALIVE_EVENTS = ("ping", "keepalive", "response.keep_alive", "response.in_progress", "response.queued")
"""Anthropic's, OpenAI's and gateways'. They show that the connection is alive, not that the model is."""

REASONING_FIELDS = ("reasoning_content", "reasoning")
"""Chat Completions has no field for reasoning. DeepSeek's name for one, and OpenRouter's."""

FAILED_FINISH_REASONS = ("error", "abort", "insufficient_system_resource")
"""OpenRouter, vLLM and DeepSeek end a broken reply with these, and need send no error beside them."""

CACHE_READ_FIELDS = (
    "cached_tokens",  # OpenAI, in the details. Kimi and Together, beside them.
    "prompt_cache_hit_tokens",  # DeepSeek
    "cache_read_input_tokens",  # Gateways to Claude
)
CACHE_WRITE_FIELDS = (
    "cache_write_tokens",  # OpenAI and OpenRouter
    "cache_creation_input_tokens",  # Gateways to Claude
)

NOT_SENT_BACK = frozenset(
    {
        "channel",  # Groq labels each delta, and refuses a message with a field that it does not know.
        "executed_tools",  # Groq's log of its own tools.
        "index",  # Mistral's place of a delta in the stream.
        "function_call",  # The old form of a call, which some servers send empty beside the new.
        "token_id",  # Together's id of a delta's token.
        "provider_metadata",  # Vercel's routing and billing record, of some kilobytes.
        "annotations",  # Sources, for display.
        "citation",  # The same, on Messages.
        "citations",
        "audio",  # Goes back only as an id, and Farhand never asks for it.
        "status",  # OpenAI sends it on a reasoning item, and refuses it there.
    }
)
"""Whatever else a provider attaches to a reply goes back to it."""

# Requests


@dataclass(frozen=True, slots=True)
class IdStyle:
    """The call ids that a provider takes."""

    pattern: str
    template: str
    """Makes one from a call's `name`, and a `number` that counts from 1 or an `index` that counts from 0."""


@dataclass(frozen=True, slots=True)
class Dialect:
    """How one server wants its requests written. The defaults suit OpenAI's and Anthropic's own APIs."""

    ids: IdStyle = IdStyle(r"[A-Za-z0-9_-]{1,40}", "call_{number}")
    keeps_own_ids: bool = True
    """An id that this model wrote goes back unchanged, whatever its style."""
    output_limit: int | None = None
    """The most that the server allows, once it has said so."""
    says_max_completion_tokens: bool = False
    asks_for_encrypted_reasoning: bool = False
    needs_string_content: bool = False
    needs_reply_after_results: bool = False
    needs_reasoning_content: bool = False
    needs_thought_signature: bool = False
    refused_fields: frozenset[str] = frozenset()
    """Optional fields and attachments that the server has named as unknown."""


@dataclass(frozen=True, slots=True)
class DialectRule:
    """Changes to a dialect, made if the regex `model` matches the model, or `refusal` a server's error."""

    changes: Mapping[str, object]
    model: str | None = None
    refusal: str | None = None


_MISTRAL_IDS = IdStyle(r"[A-Za-z0-9]{9}", "c{number:08}")

DIALECT_RULES = (
    # Mistral's tokenizers take only ids of nine letters and digits.
    DialectRule({"ids": _MISTRAL_IDS}, model=r"(mi[sx]|mini|magi|code|dev|pix)s?tral"),
    DialectRule({"ids": _MISTRAL_IDS, "keeps_own_ids": False}, refusal=r"tool call id .* length of 9"),
    # Kimi reads the tool's name from the id, and stops calling tools after ids of another form.
    DialectRule(
        {"ids": IdStyle(r"functions\.[\w-]+:\d+", "functions.{name}:{index}")}, model=r"^openai-chat:.*kimi"
    ),
    # One name can stand for several servers, as at a gateway, and one may refuse the ids of another.
    DialectRule({"keeps_own_ids": False}, refusal=r"(tool_use\.|\.call_|\]\.)id\b.*(pattern|too long)"),
    # OpenAI's reasoning models refuse the older name, which is the only one that many other servers know.
    DialectRule({"says_max_completion_tokens": True}, r"^azure-chat:", r"use 'max_completion_tokens'"),
    # OpenAI sends it unasked. Without it, reasoning cannot go back while storage is off.
    DialectRule({"asks_for_encrypted_reasoning": True}, model=r"^azure:"),
    # Groq's text-only models take no list of parts.
    DialectRule({"needs_string_content": True}, refusal=r"content must be a string"),
    # Mistral wants the model to speak between a tool's result and the user.
    DialectRule({"needs_reply_after_results": True}, refusal=r"role 'user' after role 'tool'"),
    # DeepSeek and Kimi want reasoning beside every call, even another model's, or one from before a reset.
    DialectRule(
        {"needs_reasoning_content": True},
        refusal=r"reasoning_content.*(is missing|must be passed back)|missing .?reasoning_content",
    ),
    # Gemini wants a signature on every call likewise, and has a stand-in for calls that it did not make.
    DialectRule({"needs_thought_signature": True}, refusal=r"missing a .?thought_signature"),
)

STAND_IN_THOUGHT_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}

UNKNOWN_FIELD = (
    r"unknown (parameter|field|name)|unrecognized|extra.inputs|extra_forbidden|additional propert"
    r"|property .* unsupported|not (permitted|allowed)"
)
"""A refusal of a field. If it names an attachment or one of `OPTIONAL_FIELDS`, that is left out."""

OPTIONAL_FIELDS = frozenset({"stream_options", "prompt_cache_key"})
"""Some servers refuse these, and a request means the same without them."""

NAMED_OUTPUT_LIMIT = (
    r"> (\d+), which is the maximum allowed number of output tokens"  # Anthropic
    r"|at most (\d+) completion tokens"  # OpenAI
    r"|range of max_tokens (?:is|should be) \[1, (\d+)\]"  # DeepSeek, Alibaba
    r"|max_(?:completion_)?tokens.? must be less than or equal to .?(\d+)"  # Groq
    r"|maximum tokens you requested exceeds the model limit of (\d+)"  # Bedrock
)

OUTPUT_COUNTS_AGAINST_WINDOW = r"max_(completion_|output_)?tokens|in the (completion|output)|output tokens"
"""vLLM and older Claude models refuse a request whose input and output limit together pass the window."""

# Errors

NAMED_WINDOW = (
    r"maximum \w+ length (?:is|of) (\d+)"  # OpenAI, vLLM, OpenRouter, DeepSeek, xAI
    r"|max_model_len\D{0,20}(\d+)"  # vLLM
    r"|context size \((\d+)"  # llama.cpp
    r"|range of input length should be \[1, (\d+)\]"  # Alibaba
    r"|tokens allowed \(?(\d+)"  # Gemini
    r"|model token limit: (\d+)"  # Kimi
    r"|with (\d+) maximum context length"  # Mistral
    r"|\d (?:tokens )?> (\d+)"  # Anthropic
)

STATUS_OF_CODE = {
    # Anthropic and OpenAI
    "invalid_request_error": 400,
    "invalid_prompt": 400,
    "data_residency_mismatch": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    # Bedrock
    "validationException": 400,
    "throttlingException": 429,
}
"""An error in mid-stream comes after status 200, so its code stands for its status."""

Cure = Literal["wait", "redo", "shrink", "drop pictures", "simplify history", "fix access", "stop"]
"""What to do about an error. `wait` retries for as long as an outage may last, and `redo` a few times."""


@dataclass(frozen=True, slots=True)
class ErrorRule:
    """Matches an error that has one of the `statuses`, and the `words` in its code or text."""

    cure: Cure
    statuses: Container[int | None]
    words: str = ""
    advice: str = ""


_REFUSED = frozenset(range(300, 500)) - {408, 409, 429, 499}
_INVALID = frozenset({None, 400, 415, 422})
_ANY = frozenset({None, *range(300, 600)})
_CREDIT = "Check the account's credit and limits."
_KEY = "Check {credentials}."
_NAME = "Check the model's name, the wire and the base URL."

ERROR_RULES = (
    # A spent quota comes as 429 from OpenAI, and as 400 or 429 from Anthropic.
    ErrorRule("fix access", {402}, advice=_CREDIT),
    ErrorRule(
        "fix access",
        _ANY,
        r"insufficient.(quota|balance|credits)|credit balance|spend(ing)?[ _]limit|usage[ _]limits?\b"
        r"|billing_hard_limit|arrearage",
        _CREDIT,
    ),
    # A request above the whole allowance for a minute never gets through, however long it waits.
    ErrorRule("shrink", {429}, r"request too large"),
    ErrorRule("wait", {429}),
    # A gateway may pass on a rate limit under another status.
    ErrorRule("wait", {400, 403}, r"rate.limit.(exceeded|reached|error)"),
    ErrorRule("shrink", {413}),
    # An overflow is known only by its words, and llama.cpp sends one as 500.
    ErrorRule(
        "shrink",
        _INVALID,
        r"context[ _](length|window|size|limit)|(prompt|input) (is )?too long|maximum (prompt|model) length"
        r"|input token count|exceeded model token limit|string_above_max_length|range of input length"
        r"|too_many_prompt_tokens|max_model_len|reduce the length of|prompt exceeds max length",
    ),
    # A gateway may pass one on as 500 or 502, where only the plainest words count.
    ErrorRule(
        "shrink",
        {500, 502},
        r"context size has been exceeded|exceeds the (available )?context|maximum context length is"
        r"|prompt (is )?too long|context.?(length|window).?exceeded",
    ),
    # The model wrote a call that Groq or Ollama could not parse. The request was good.
    ErrorRule(
        "redo", _ANY, r"tool_use_failed|output_parse_failed|error parsing tool call|failed to parse input"
    ),
    # OpenAI and OpenRouter report as an error a reply that the output limit left empty.
    ErrorRule("stop", _INVALID, r"output limit was reached|token limit reached", "Raise the output limit."),
    # xAI and Gemini send a bad key as 400.
    ErrorRule(
        "fix access", _INVALID, r"(incorrect|invalid|wrong).api.key|api.key.(not valid|invalid|expired)", _KEY
    ),
    # So do DeepSeek, Mistral, OpenRouter, xAI, Xiaomi and Bedrock an unknown model.
    ErrorRule(
        "fix access",
        _REFUSED | {None},
        r"model.not.(found|exist|available)|(invalid|unknown|not a valid|not supported).model\b"
        r"|supported api model names|model identifier is invalid|on-demand throughput",
        _NAME,
    ),
    # A text-only model is a 403 at Cerebras, a 404 at OpenRouter and a 500 at llama.cpp.
    ErrorRule("drop pictures", {403, 404, 500}, r"multimodal.(is.)?not|support image|image input is not"),
    ErrorRule("drop pictures", _INVALID, r"image|\bvision|multi-?modal|content must be a string"),
    # A policy block may come in mid-stream, or from OpenRouter as 403. Asking again gets the same.
    ErrorRule(
        "stop",
        _REFUSED | {None},
        r"(bio|cyber|usage|content|management|filtering)[ _]polic|policy.violation|content.filter|flagged"
        r"|data.?inspection.?failed|content exists risk",
        "Reword the task.",
    ),
    ErrorRule("fix access", {401, 403}, advice=_KEY),
    # The server cannot take what every request has, so nothing in the history is at fault.
    ErrorRule(
        "fix access",
        _ANY,
        r"requires --(jinja|tool-call-parser|enable-auto-tool-choice)|does not support tools|support tool use"
        r"|(tool|function) calling.? (is )?not support|role. does not support",
        "Use a model and a server that take tools and a system prompt.",
    ),
    # Simplifying loses part of the history, so the error must point into it. Item 0 is never cut.
    ErrorRule(
        "simplify history",
        _INVALID | {404},
        r"\b(messages|input|contents)(\.|\[|', )[1-9]|signature|thinking.? block|encrypted.content"
        r"|reasoning_content|\bitem (with id )?'|tool_(use|result).? (ids?|blocks?)|tool.call.id"
        r"|with .tool_calls|no tool (output|call) found|roles must alternate|(unexpected|expected last) role"
        r"|number of function (calls|response)",
    ),
    # llama.cpp takes the blame for a history that its chat template cannot render.
    ErrorRule("simplify history", {500}, r"parse tool call arguments|jinja exception"),
    # llama.cpp sends 500 for a request that can never work, and gateways 404.
    ErrorRule("stop", {404, 500}, r"input is not supported|support \w+ input|cannot use both"),
    ErrorRule("fix access", {404, 405, 501}, advice=_NAME),
    ErrorRule("stop", _REFUSED),
)
"""The first match counts. Any other failure is an outage, and its cure is to wait."""
