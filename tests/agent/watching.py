"""Helpers for tests that drive an Agent and look at what its model was sent."""

import asyncio
import itertools

from harness.llm.estimate import leaves
from harness.llm.types import Answer, Text


class Events(list):
    """An `on_event` handler that tests can wait on."""

    def __init__(self):
        self._changed = asyncio.Event()

    def __call__(self, event):
        self.append(event)
        self._changed.set()

    def of(self, kind):
        return [event for event in self if event.type == kind]

    async def until(self, kind, where=lambda event: True):
        async with asyncio.timeout(120):
            while not (found := [event for event in self.of(kind) if where(event)]):
                self._changed.clear()
                await self._changed.wait()
        return found[0]


def text_of(*messages):
    return "\n".join(leaf.text for leaf in leaves(messages) if isinstance(leaf, Text))


def newest(request):
    return text_of(request.messages[-1])


def answers(request):
    return [part for message in request.messages for part in message.parts if isinstance(part, Answer)]


def assert_each_extends_the_last(requests):
    for before, after in itertools.pairwise(requests):
        assert (after.system, after.tools) == (before.system, before.tools)
        assert after.messages[: len(before.messages)] == before.messages
