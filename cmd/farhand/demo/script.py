"""The demo's scripted model. Its words are fixed, but each step waits for the real result that it needs."""

import re
from collections.abc import Generator

from harness.llm.types import Answer, PictureContent, Request, Text, UserMessage
from harness.testing import Reply, bash, call, reply

TASK = "The tests fail. Fix them, then draw the picture and check that it looks right."
TESTS = "python3 -m unittest"


class DemoScript:
    """Answers each request of the demo with its next step."""

    def __init__(self) -> None:
        self.waiting_for: str | None = "its first request"
        """None once the script has played to its end."""
        self._text = ""
        self._pictures: list[PictureContent] = []
        self._steps = self._play()

    def __call__(self, request: Request) -> Reply:
        parts = [part for each in request.messages if isinstance(each, UserMessage) for part in each.parts]
        content = [each for part in parts for each in (part.content if isinstance(part, Answer) else [part])]
        self._text = "\n".join(each.text for each in content if isinstance(each, Text))
        self._pictures = [each for each in content if isinstance(each, PictureContent)]
        return next(self._steps)

    def _play(self) -> Generator[Reply, None, None]:
        yield reply(
            "The picture's points take a while to compute, so I'll start on them now and test meanwhile.",
            bash("python3 compute.py /tmp/depths.json", wait=1),
            bash(TESTS),
        )
        failed = yield from self._see("the failing tests", r"FAILED \(failures=(\d+)\)\s+\[Exit code 1")

        yield reply(
            f"{failed[1]} tests fail, on colours out of range.", bash("grep -n -A2 'def blend' palette.py")
        )
        fault = yield from self._see("the source of blend", r"(?m)^(\d+)-.*a \+ \(a - b\)")

        yield reply(
            f"Line {fault[1]} steps away from the end colour, rather than towards it.",
            bash(f"sed -i '{fault[1]}s/(a - b)/(b - a)/' palette.py && {TESTS}"),
        )
        passed = yield from self._see("the tests to pass", r"Ran (\d+) tests in \S+\s+OK\s+\[Exit code 0")
        size = yield from self._see("the points", r"Computed (\d+) x (\d+) points")

        yield reply(
            "The tests pass, and the points are ready.",
            bash("python3 paint.py /tmp/depths.json /tmp/seahorse.png"),
        )
        painted = yield from self._see("the painting", r"Painted (\S+)")

        yield reply(call("ViewImage", path=painted[1]))
        while [(each.width, each.height) for each in self._pictures] != [(int(size[1]), int(size[2]))]:
            yield self._wait("the picture")

        self.waiting_for = None
        yield reply(
            f"`blend` had its subtraction the wrong way round. All {passed[1]} tests pass now, "
            f"and the picture came back at {size[1]} x {size[2]} pixels."
        )

    def _see(self, what: str, pattern: str) -> Generator[Reply, None, re.Match[str]]:
        while not (match := re.search(pattern, self._text)):
            yield self._wait(what)
        return match

    def _wait(self, what: str) -> Reply:
        """A reply with no call sleeps until a running one ends. If none is running, it ends the run."""
        self.waiting_for = what
        return reply(f"Waiting for {what}.")
