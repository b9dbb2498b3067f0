"""Renders a session's HTML page from the Jinja templates."""

import base64
import hashlib
import json
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib.resources import files

import jinja2
from markupsafe import Markup

from farhand.display import changes, ending, words
from farhand.page.diffs import Diffs
from farhand.page.outline import arrange
from farhand.page.timeline import strips
from harness.coordinator.state import State
from harness.llm.types import PictureContent
from harness.session.events import events_of
from harness.session.items import Item
from harness.session.summary import SessionInfo
from harness.text import harmless, one_line

_PICTURE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")


def render(info: SessionInfo, status: str, history: Sequence[Item], diffs: Diffs) -> str:
    """The whole page, with its style sheet and pictures inlined."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_shown,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "arguments": _arguments,
        "count": words.count,
        "dollars": words.dollars,
        "duration": words.duration,
        "moment": lambda at: f"{datetime.fromtimestamp(at, UTC):%Y-%m-%d %H:%M:%S} UTC",
        "number": "{:,}".format,
        "one_line": one_line,
        "ref_name": changes.ref_name,
        "source": _source,
    }
    style = files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    state = State.of(history)
    outline = arrange(event for item in history for event in events_of(item))
    return environment.get_template("page.html.jinja").render(
        info=info,
        status=status,
        spending=ending.spending(state.spent),
        context=state.context,
        outline=outline,
        strips=list(strips(outline.turns)),
        sizes=[(turn.number, turn.reply.usage.input_tokens) for turn in outline.turns if turn.reply],
        diffs=diffs,
        why_left=changes.WHY_LEFT,
        style=Markup(style),
        style_hash=base64.b64encode(hashlib.sha256(style.encode()).digest()).decode(),
    )


def _shown(value: object) -> object:
    """Escape control and bidirectional characters, which HTML escaping lets through."""
    return harmless(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _source(picture: PictureContent) -> str | None:
    return picture.data_url if picture.media_type in _PICTURE_TYPES else None


def _arguments(written: str) -> list[tuple[str, str]]:
    """A call's arguments as (name, text), so that a script reads as one. Other JSON is shown as written."""
    try:
        pairs = json.loads(written).items()
        return [(name, value if isinstance(value, str) else json.dumps(value)) for name, value in pairs]
    except (ValueError, AttributeError, RecursionError):
        return [("as written", written)]
