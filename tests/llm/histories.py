"""Short ways to write a history, and to compare two."""

from io import BytesIO

from PIL import Image

from harness.llm.types import Answer, PictureContent, Request, Text, ToolSchema, UserMessage

BASH = ToolSchema(
    name="Bash",
    description="Run a command.",
    parameters={
        "type": "object",
        "properties": {"command": {"type": "string"}, "wait": {"type": "number"}},
        "required": ["command"],
    },
)


def content(parts):
    return tuple(Text(text=part) if isinstance(part, str) else part for part in parts)


def user(*parts):
    return UserMessage(parts=content(parts))


def answer(call, *parts, is_error=False):
    return Answer(call_id=call.id, content=content(parts), is_error=is_error)


def png(width=4, height=4):
    data = BytesIO()
    Image.new("RGB", (width, height), "red").save(data, "PNG")
    return PictureContent(media_type="image/png", data=data.getvalue(), width=width, height=height)


async def ask(adapter, *messages, progress=lambda _: None):
    return await adapter.complete(
        Request("Be brief.", (BASH,), messages or (user("Hi"),), "session"), progress
    )


def blocks(request):
    return [request.system, request.tools, *((m.role, part) for m in request.messages for part in m.parts)]


def extends(later, earlier):
    return blocks(later)[: len(blocks(earlier))] == blocks(earlier)
