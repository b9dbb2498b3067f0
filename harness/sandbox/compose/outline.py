"""`Outline`: all that a YAML document could mean, for checks that must hold however another parser reads it.

Parsers differ on tags, on which of two merged keys wins, and on the case of keys. So here tags mean nothing,
and a key has every value that was given for it in any spelling.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO

import yaml

_NULLS = ("", "~", "null", "Null", "NULL")


@dataclass(eq=False, slots=True)
class Outline:
    """A scalar, a sequence or a mapping. What it is not is empty."""

    text: str | None = None
    items: list["Outline"] = field(default_factory=list)
    fields: dict[str, dict["Outline", None]] = field(default_factory=dict)
    """The values of each key in lower case, as an ordered set."""

    def each(self, key: str) -> list["Outline"]:
        """All the values of a key, with a list's items in place of the list."""
        return [item for value in self.fields.get(key, ()) for item in value.items or (value,)]

    def texts(self, key: str) -> list[str]:
        """Those of `each` that are scalars."""
        return [each.text for each in self.each(key) if each.text is not None]


def read_outlines(content: IO[bytes] | str) -> list[Outline]:
    """Parse each document of a stream. Raises yaml.YAMLError."""
    # Compose's parser descends from libyaml, and both take tabs that the pure Python one refuses.
    events = yaml.parse(content, getattr(yaml, "CBaseLoader", yaml.BaseLoader))
    anchors: dict[str | None, Outline] = {}
    starts = (event for event in events if isinstance(event, yaml.DocumentStartEvent))
    return [_read(next(events), events, anchors) for _ in starts]


def _read(first: yaml.Event, events: Iterator[yaml.Event], anchors: dict[str | None, Outline]) -> Outline:
    assert isinstance(first, yaml.NodeEvent)
    if isinstance(first, yaml.AliasEvent):
        if first.anchor not in anchors:
            raise yaml.YAMLError(f"no anchor {first.anchor!r} comes before its alias\n{first.start_mark}")
        return anchors[first.anchor]
    anchors[first.anchor] = node = Outline()
    if isinstance(first, yaml.ScalarEvent):
        if first.tag and first.tag.endswith("binary"):
            raise yaml.YAMLError(f"a binary value cannot be checked\n{first.start_mark}")
        is_null = first.value in _NULLS and not first.style and first.tag in (None, "!reset")
        node.text = None if is_null else first.value
        return node
    children = []
    while not isinstance(event := next(events), yaml.CollectionEndEvent):
        children.append(_read(event, events, anchors))
    if isinstance(first, yaml.SequenceStartEvent):
        node.items = children
        return node
    for key, value in zip(children[::2], children[1::2], strict=True):
        sources = (value.items or [value]) if key.text == "<<" else []
        merged = [pair for source in sources for pair in source.fields.items()]
        for name, values in [*merged, ((key.text or "").casefold(), {value: None})]:
            node.fields.setdefault(name, {}).update(values)
    return node
