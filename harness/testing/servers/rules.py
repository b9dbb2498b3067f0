"""What the test servers share: request checks, token counts, and hashes for caches and signatures."""

import hashlib
import re
from base64 import b64decode
from dataclasses import dataclass
from io import BytesIO
from typing import Any

from harness.llm.estimate import leaves
from harness.llm.types import Answer, AssistantMessage, Call, Message, PictureContent, Usage
from harness.testing.servers.faults import HttpFault

Json = dict[str, Any]


def require(holds: object, complaint: str) -> None:
    """Refuse the request with status 400 and `complaint`, unless `holds` is true."""
    if not holds:
        raise HttpFault(400, complaint)


def require_name(name: str, what: str, longest: int) -> str:
    """Return a tool's name, or refuse the request if it is not valid."""
    require(
        re.fullmatch(f"[a-zA-Z0-9_-]{{1,{longest}}}", name), f"{what}: {name!r} does not match the pattern"
    )
    return name


def picture(media_type: str, encoded: str, most_bytes: int) -> PictureContent:
    """Decode a Base64 picture, or refuse the request if its type or size is not valid."""
    from PIL import Image, UnidentifiedImageError

    require(media_type in ("image/png", "image/jpeg", "image/gif", "image/webp"), "unsupported image type")
    require(len(encoded) <= most_bytes, f"image exceeds the maximum of {most_bytes} bytes")
    data = b64decode(encoded, validate=True)
    try:
        image = Image.open(BytesIO(data))
    except UnidentifiedImageError:
        raise HttpFault(400, "Could not process image") from None
    require(image.get_format_mimetype() == media_type, f"image is not of the type {media_type}")
    return PictureContent(media_type=media_type, data=data, width=image.width, height=image.height)


def picture_at(url: str) -> PictureContent:
    """Decode the picture in a `data:` URL."""
    media_type, _, encoded = url.removeprefix("data:").partition(";base64,")
    return picture(media_type, encoded, 20_000_000)


def usage_fields(usage: Usage, input_name: str, output_name: str) -> Json:
    """Encode token counts for either of OpenAI's wires, which differ only in two names."""
    details = {"cached_tokens": usage.cache_read_tokens, "cache_write_tokens": usage.cache_write_tokens}
    return {
        input_name: usage.input_tokens,
        f"{input_name}_details": details,
        output_name: usage.output_tokens,
        "total_tokens": usage.input_tokens + usage.output_tokens,
    }


def tokens(message: Message) -> int:
    """Count a message's tokens, at four characters each."""
    return 4 + sum(
        part.width * part.height // 750
        if isinstance(part, PictureContent)
        else len(part.arguments if isinstance(part, Call) else part.text) // 4
        for part in leaves([message])
    )


def sign(digest: str, text: str) -> str:
    """A signature that holds for this thinking after this exact prefix, and for nothing else."""
    return hashlib.sha256(ascii((digest, text)).encode()).hexdigest()


@dataclass(frozen=True, slots=True)
class Prefix:
    """A request up to the end of one message, found valid so far."""

    digest: str
    tokens: int
    pictures: tuple[PictureContent, ...] = ()
    open_calls: tuple[str, ...] = ()

    def then(self, message: Message) -> "Prefix":
        """Return this prefix extended by `message`. Refuses calls and results that are not paired."""
        answered = [part.call_id for part in message.parts if isinstance(part, Answer)]
        require(
            sorted(answered) == sorted(self.open_calls),
            f"messages: the tool calls {self.open_calls} were followed by tool results for {answered}",
        )
        require(
            all(isinstance(part, Answer) for part in message.parts[: len(answered)]),
            "messages: tool results must come first, straight after their tool calls",
        )
        calls = tuple(call.id for call in message.calls) if isinstance(message, AssistantMessage) else ()
        require(len(set(calls)) == len(calls), "messages: tool call ids must be unique")
        return Prefix(
            sign(self.digest, message.model_dump_json()),
            self.tokens + tokens(message),
            self.pictures + tuple(part for part in leaves([message]) if isinstance(part, PictureContent)),
            calls,
        )
