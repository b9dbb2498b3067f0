"""Styles the commonest Markdown of a reply, a line at a time, so that it can be shown as it arrives."""

import re
from collections.abc import Iterator

from farhand.display.session import wrap
from farhand.display.terminal import Line, Span

_FENCE = re.compile(r"\s*(`{3,}+(?!.*`)|~{3,})")
_HEADING = re.compile(r"#{1,6} ")
_INLINE = re.compile(r"(`[^`]+`|(?<![\w*])\*\*\w[^*`]*(?<=\S)\*\*(?![\w*]))")


class MarkdownStyler:
    """Styles the lines of one reply, and remembers whether they are inside a code fence."""

    def __init__(self) -> None:
        self._fence = ""

    def whole(self, text: str) -> Line:
        """Style a complete line, which may open or close a fence."""
        fence = _FENCE.match(text)
        if fence and not self._fence:
            self._fence = fence[1]
        elif fence and text.strip() == fence[1] and fence[1].startswith(self._fence):
            self._fence = ""
        else:
            return self.partial(text)
        return [("dim", text)]

    def partial(self, text: str) -> Line:
        """Style a line that may still grow. Code is not wrapped or changed, so that it can be copied."""
        if self._fence:
            return [("cyan", text)]
        return [("bold", wrap(text))] if _HEADING.match(text) else list(_inline(wrap(text)))


def _inline(text: str) -> Iterator[Span]:
    for index, piece in enumerate(_INLINE.split(text)):
        if index % 2 == 0:
            yield piece
        else:
            yield ("cyan", piece) if piece.startswith("`") else ("bold", piece[2:-2])
