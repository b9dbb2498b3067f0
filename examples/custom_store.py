"""Another store in place of the default one. With this, no history is written to disk."""

import asyncio

from harness import Agent, Sessions
from harness.session.memory import MemoryStore
from harness.testing import ScriptedModel, bash


async def main() -> None:
    store = MemoryStore()
    # Scripted, so that this runs with no key. Pass "anthropic:MODEL" instead for a real one.
    model = ScriptedModel([bash("echo hello >greeting.txt"), "Written.", bash("cat greeting.txt"), "Read."])

    first = await Agent(model, store=store).run("Write a greeting.")
    second = await Agent(model, store=store, session=first.session, resume=True).run("Read it back.")
    print(f"{second.spent.turns} turns; changed: {', '.join(change.path for change in second.changes)}")

    async with Sessions(store) as sessions:
        await sessions.remove(first.session, force=True)


if __name__ == "__main__":
    asyncio.run(main())
