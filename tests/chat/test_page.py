import base64
import hashlib
import io
import re
from collections import defaultdict
from html.parser import HTMLParser

import pytest
from PIL import Image

from farhand.page.diffs import Diffs
from farhand.page.outline import arrange
from farhand.page.render import render
from farhand.page.timeline import strips
from harness import Agent
from harness.llm.types import AssistantMessage, Call, PictureContent, Response, Text, Thinking, Usage
from harness.session import items
from harness.session.events import events_of
from harness.session.inputs import Say
from harness.session.summary import SessionInfo, Summary
from harness.testing import ScriptedModel, bash, call

HOSTILE = "</pre></title></svg>\"'><script>alert(1)</script><img src=x onerror=1>{{7*7}}\x1b[31m\u202e"
SHOWN = HOSTILE.replace("\x1b", "␛").replace("\u202e", "\\u202e")


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.html, self.tags, self.values, self.texts = html, defaultdict(int), defaultdict(list), []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        for name, value in attributes:
            self.values[name].append(value)

    def handle_data(self, data):
        self.texts.append(data)

    def assert_inert(self):
        assert "script" not in self.tags
        assert not [name for name in self.values if name.startswith("on") or name == "style"]
        assert all(source.startswith("data:image/png;base64,") for source in self.values["src"])
        assert {link.removeprefix("#") for link in self.values["href"]} <= set(self.values["id"])
        assert not re.search("[\x1b\u202e]", self.html)
        style = re.search("<style>(.*?)</style>", self.html, re.DOTALL)[1]
        digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
        assert self.values["content"][0].startswith(
            f"default-src 'none'; img-src data:; style-src 'sha256-{digest}'"
        )


def turn(number, at, *call_ids, text="Going on."):
    calls = [Call(id=each, name=text, arguments=text) for each in call_ids]
    message = AssistantMessage(parts=(Thinking(text=text), Text(text=text), *calls), model="m")
    response = Response(message=message, usage=Usage(input_tokens=1000 + number))
    statuses = tuple(items.CallStatus(call_id=each, title=text) for each in call_ids)
    return [
        items.TurnStarted(at=at, turn=number, still_running={"long": ()}),
        items.Responded(at=at + 1, turn=number, response=response, statuses=statuses),
    ]


def ended(call_id, at, *content):
    return items.CallEnded(at=at, call_id=call_id, content=content or (Text(text="ok"),))


def long_history(turns):
    history = []
    for number in range(1, turns + 1):
        history += [*turn(number, number * 3, f"c{number}"), ended(f"c{number}", number * 3 + 2)]
    return history


def page_of(history, text="A task"):
    info = SessionInfo("id", text, None, 0, False, Summary(title=text, model=text))
    return Page(render(info, "finished", history, Diffs()))


def test_markup_and_escape_sequences_stay_text_wherever_they_come():
    report = (items.Change(action="omitted", what=HOSTILE, count=2, tokens=1234),)
    history = [
        items.Framed(at=0, model=HOSTILE, system=HOSTILE, tools=()),
        items.Accepted(at=0, input=Say(text=HOSTILE)),
        *turn(1, 0, HOSTILE, text=HOSTILE),
        ended(
            HOSTILE,
            2,
            Text(text=HOSTILE),
            PictureContent(media_type="image/svg+xml", data=b"<", width=1, height=1),
        ),
        items.ContextReset(at=3, cause="window", messages=(), report=report),
        items.RunEnded(at=4, status="failed", reason=HOSTILE),
    ]
    page = page_of(history, HOSTILE)
    page.assert_inert()
    assert "img" not in page.tags
    assert page.texts.count(SHOWN) >= 8
    assert {f"omitted {SHOWN}", "1,234"} <= {text.strip() for text in page.texts}


def test_what_overlaps_in_time_gets_lanes_and_idle_time_is_left_out():
    history = [
        *turn(1, 0, "long", "short"),
        ended("short", 2),
        *turn(2, 4, "next"),
        ended("next", 6),
        ended("long", 10),
        items.RunEnded(at=10, status="finished"),
        *turn(3, 9000, "open"),
    ]
    first, second = strips(arrange(event for item in history for event in events_of(item)).turns)
    assert [(bar.anchor, bar.lane, bar.left, bar.width) for bar in first.bars] == [
        ("turn-1", 0, 0, 10),
        ("turn-2", 0, 40, 10),
        ("call-0", 1, 10, 90),
        ("call-1", 2, 10, 10),
        ("call-2", 2, 50, 10),
    ]
    assert (second.seconds, [bar.kind for bar in second.bars]) == (1, ["request", "open"])


@pytest.mark.parametrize("turns", [0, 2000])
def test_the_page_grows_no_faster_than_the_session(turns):
    page = page_of(long_history(turns))
    page.assert_inert()
    assert page.tags["section"] == turns
    assert sum(page.tags.values()) < 50 + 30 * turns


async def test_a_real_session_has_its_picture_and_each_turns_diff(farhand, project):
    Image.new("RGB", (3, 2), "red").save(project / "red.png")
    script = [
        bash("echo '<b>first</b>' >> notes.txt; cp red.png '<i>.png'"),
        call("ViewImage", path="red.png"),
        bash("echo second >> notes.txt"),
        "Done.",
    ]
    await Agent(ScriptedModel(script), workspace=project, session="one", keep=False).run("Go")
    farhand("show", "one", "--html", "../page.html")
    page = Page((project.parent / "page.html").read_text())
    page.assert_inert()
    (source,) = page.values["src"]
    assert Image.open(io.BytesIO(base64.b64decode(source.partition(",")[2]))).getpixel((0, 0)) == (255, 0, 0)
    whole, *turns = (
        [text for text in Page(part).texts if re.match(r"\+[<s]", text)]
        for part in page.html.split("<section")
    )
    assert whole == ["+<b>first</b>\n+second"]
    assert turns == [["+<b>first</b>"], [], ["+second"], []]
    assert "<i>.png" in page.texts
    assert "The file is binary." in page.html
    assert "No such file" in farhand("show", "--html", "missing/page.html", status=1).err
