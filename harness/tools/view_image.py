"""ViewImage: shows the model a picture."""

import re
from collections.abc import Sequence

from pydantic import Field

from harness.llm.types import Picture, Text
from harness.text import one_line
from harness.tools.base import Parameters, SystemText, Tool
from harness.tools.output import text_output, unfinished_output
from harness.tools.translator import Plan, ToolOutput
from sandbox_agent.state import OperationState
from sandbox_agent.wire import sandbox_pb2 as wire

# What every provider accepts, however many pictures a request holds.
MAX_SIDE = 2000
MAX_BYTES = 3_750_000

_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"(?s)RIFF....WEBP",
}


class ViewImageArguments(Parameters):
    path: SystemText = Field(max_length=4096)


class ViewImage(Tool[ViewImageArguments]):
    name = "ViewImage"
    description = "Look at a picture file in the sandbox (PNG, JPEG, GIF, WebP, BMP, TIFF)."
    parameters = ViewImageArguments

    def plan(self, arguments: ViewImageArguments) -> Plan:
        view = wire.ViewImage(path=arguments.path, max_side=MAX_SIDE, max_bytes=MAX_BYTES)
        return Plan(arguments.path, [wire.Operation(view_image=view)])

    def report(self, arguments: ViewImageArguments, states: Sequence[OperationState]) -> ToolOutput:
        result = states[0].result
        if result is None or not result.HasField("picture"):
            return unfinished_output(states[0])
        picture = result.picture
        if not _acceptable(picture):
            return text_output("Failed: the sandbox sent a picture that no model accepts.", is_error=True)
        caption = f"{one_line(arguments.path)}: {picture.width}x{picture.height} pixels"
        if picture.source_width > picture.width or picture.source_height > picture.height:
            caption += f", scaled down from {picture.source_width}x{picture.source_height}"
        if picture.first_frame:
            caption += "; only the first frame of several"
        shown = Picture(
            media_type=picture.media_type, data=picture.data, width=picture.width, height=picture.height
        )
        return ToolOutput((Text(text=caption + "."), shown))


def _acceptable(picture: wire.Picture) -> bool:
    """All that can be checked without decoding it, which the host never does."""
    signature = _SIGNATURES.get(picture.media_type)
    return (
        signature is not None
        and re.match(signature, picture.data) is not None
        and len(picture.data) <= MAX_BYTES
        and all(0 < side <= MAX_SIDE for side in (picture.width, picture.height))
    )
