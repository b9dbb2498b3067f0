"""Numbers the tool output of a session, so that old output can be dropped and read again."""

from collections.abc import Iterable

from harness.llm.types import Content, Text, ToolSchema

READ_OUTPUT = ToolSchema(
    name="ReadOutput",
    description="Read an earlier tool output that was left out of the context. Nothing runs again.",
    parameters={"type": "object", "properties": {"number": {"type": "integer"}}, "required": ["number"]},
)

_FEWEST_DROPPED_CHARACTERS = 600
"""A shorter output saves too little to pay for its placeholder and the risk of a turn to fetch it."""
_LONGEST_STATUS = 200


class OutputIndex:
    """Every tool output of a session, numbered from 1.

    Numbers are stored in placeholders, so the rule for what gets a number must never change.
    """

    def __init__(self) -> None:
        self.texts: list[str] = []
        self._droppable: dict[str, int] = {}
        self._repeats = 0

    def add(self, content: Iterable[Content]) -> None:
        """Give each text in a tool's result the next number."""
        for text in (part.text for part in content if isinstance(part, Text)):
            if number := self.number(text):
                text = self.texts[number - 1]
                self._repeats += 1
            elif len(text) >= _FEWEST_DROPPED_CHARACTERS:
                self._droppable[text] = len(self.texts) + 1
            self.texts.append(text)

    def number(self, text: str) -> int | None:
        """The number of the output with this text, if it is long enough to drop."""
        return self._droppable.get(text)

    @property
    def refetch_rate(self) -> float:
        """The share of long outputs that the model fetches again, by any means. It starts at 1 in 5."""
        return (self._repeats + 2) / (len(self._droppable) + 10)


def placeholder(number: int, text: str) -> str:
    """Return the text that replaces a dropped output. A last line in brackets, like an exit code, stays."""
    last = text.rpartition("\n")[2]
    status = f"\n{last}" if last.startswith("[") and len(last) <= _LONGEST_STATUS else ""
    return f"[Old output left out. {READ_OUTPUT.name}(number={number}) shows it again.]{status}"
