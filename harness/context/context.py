"""What the model has been shown since the last context reset."""

from collections.abc import Iterable

from harness.context.size import frame_tokens, leaf_tokens, leaves
from harness.llm.types import Message, Picture, Response, ToolSchema


class Context:
    """Keeps running totals, so that judging its size costs the same on every turn."""

    def __init__(self) -> None:
        self.model = ""
        self.system = ""
        self.tools: tuple[ToolSchema, ...] = ()
        self.messages: list[Message] = []
        self.task = ""
        """The first thing that the user said."""
        self.unread: list[str] = []
        """What the user has said since the last response. No edit may cut it."""
        self.window: int | None = None
        """The model's window, if its provider has named it."""
        self.takes_pictures: bool | None = None
        """What became of the first request with a picture. One refused later may just be a bad one."""
        self.reframed = False
        """The model, prompt or tools changed under these messages, so a reset is owed."""
        self.tokens = 0
        self.pictures = 0
        self.picture_bytes = 0

    def frame(self, model: str, system: str, tools: tuple[ToolSchema, ...]) -> None:
        if model != self.model:
            self.forget_server()
        self.model, self.system, self.tools = model, system, tools
        self.replace(self.messages)
        self.reframed = bool(self.messages)

    def forget_server(self) -> None:
        self.window = self.takes_pictures = None

    def append(self, message: Message) -> None:
        self.messages.append(message)
        for leaf in leaves([message]):
            self.tokens += leaf_tokens(leaf)
            if isinstance(leaf, Picture):
                self.pictures += 1
                self.picture_bytes += len(leaf.data)

    def replace(self, messages: Iterable[Message]) -> None:
        self.messages = []
        self.reframed = False
        self.tokens = frame_tokens(self.system, self.tools)
        self.pictures = self.picture_bytes = 0
        for message in messages:
            self.append(message)

    def answered(self, response: Response) -> None:
        """Add the response. The provider's count of everything so far takes the estimate's place."""
        self.append(response.message)
        self.unread = []
        if self.pictures:
            self.takes_pictures = True
        if (usage := response.usage).input_tokens:
            self.tokens = usage.input_tokens + usage.output_tokens
