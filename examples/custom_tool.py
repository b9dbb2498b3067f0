"""A tool of your own, whose one call makes two operations."""

import asyncio
from collections.abc import Sequence
from difflib import unified_diff

from harness import Agent, Sandbox
from harness.testing import ScriptedModel, call
from harness.tools import Parameters, Plan, Tool, ToolOutput, text_output, unfinished_output
from sandbox_agent.state import OperationState
from sandbox_agent.wire import sandbox_pb2 as wire


class CompareArguments(Parameters):
    old: str
    new: str


class Compare(Tool[CompareArguments]):
    name = "Compare"
    description = "Show how two text files differ, in their first 8 KB."
    parameters = CompareArguments

    def plan(self, arguments: CompareArguments) -> Plan:
        reads = [wire.ReadFile(path=path, max_bytes=8000) for path in (arguments.old, arguments.new)]
        return Plan(f"{arguments.old} against {arguments.new}", [wire.Operation(read_file=r) for r in reads])

    def report(self, arguments: CompareArguments, states: Sequence[OperationState]) -> ToolOutput:
        texts = []
        for state in states:
            if state.result is None or not state.result.HasField("file"):
                return unfinished_output(state)
            texts.append(state.result.file.data.decode(errors="replace").splitlines())
        return text_output("\n".join(unified_diff(*texts, lineterm="")) or "They are the same.")


async def main() -> None:
    # Scripted, so that this runs with no key. Pass "anthropic:MODEL" instead for a real one.
    model = ScriptedModel([call("Compare", old="a.txt", new="b.txt"), "The second line changed."])
    async with Sandbox.open() as box:
        await box.write_file("a.txt", b"red\ngreen\n")
        await box.write_file("b.txt", b"red\nblue\n")
        agent = Agent(model, sandbox=box, tools=["Bash", Compare()])
        events = agent.events()
        await agent.run("How do a.txt and b.txt differ?")
    async for event in events:
        if event.type == "call_finished":
            print(*(part.text for part in event.content if part.kind == "text"))


if __name__ == "__main__":
    asyncio.run(main())
