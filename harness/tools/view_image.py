"""The ViewImage tool, which shows the model a picture."""

from collections.abc import Sequence

from pydantic import Field

from harness.llm.types import PictureContent, Text
from harness.text import one_line
from harness.tools.base import Parameters, SystemText, Tool
from harness.tools.output import text_output, unfinished_output
from harness.tools.translator import Plan, ToolOutput
from sandbox_agent.shared.pictures import MAX_BYTES, MAX_SIDE, picture_problem
from sandbox_agent.state import OperationState
from sandbox_agent.wire import sandbox_pb2 as wire


class ViewImageArguments(Parameters):
    """The arguments of a ViewImage call."""

    path: SystemText = Field(max_length=4096)


class ViewImage(Tool[ViewImageArguments]):
    """Has the sandbox decode and scale an image file, and returns it to the model."""

    name = "ViewImage"
    description = "Look at a picture file in the sandbox (PNG, JPEG, GIF, WebP, BMP, TIFF)."
    parameters = ViewImageArguments

    def plan(self, arguments: ViewImageArguments) -> Plan:
        """Return the operation that loads the picture."""
        view = wire.ViewImage(path=arguments.path, max_side=MAX_SIDE, max_bytes=MAX_BYTES)
        return Plan(arguments.path, [wire.Operation(view_image=view)])

    def report(self, arguments: ViewImageArguments, states: Sequence[OperationState]) -> ToolOutput:
        """Return the picture with a caption that gives its size, or the reason why there is none."""
        result = states[0].result
        if result is None or not result.HasField("picture"):
            return unfinished_output(states[0])
        picture = result.picture
        if picture_problem(states[0].operation.view_image, picture):
            return text_output("Failed: the sandbox sent a picture that no model accepts.", is_error=True)
        caption = f"{one_line(arguments.path)}: {picture.width}x{picture.height} pixels"
        if picture.source_width > picture.width or picture.source_height > picture.height:
            caption += f", scaled down from {picture.source_width}x{picture.source_height}"
        if picture.first_frame:
            caption += "; only the first frame of several"
        shown = PictureContent(
            media_type=picture.media_type, data=picture.data, width=picture.width, height=picture.height
        )
        return ToolOutput((Text(text=caption + "."), shown))
