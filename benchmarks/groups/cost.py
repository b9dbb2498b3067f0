"""What a long scripted session costs at a provider's prices, and how long its turns wait for summaries.

It measures cost, and not success at tasks: the model is a script, which no lost detail can mislead.
"""

from benchmarks.agents import Agent, both_agents
from benchmarks.cost.cache import MODEL
from benchmarks.cost.provider import PricingServer
from benchmarks.cost.script import MIXES, Step, draw
from benchmarks.rows import Better, Row, Zero
from benchmarks.run import Run
from harness.bench.sampling import expect
from harness.bench.series import Series


async def measure(run: Run) -> None:
    count = run.pick(300, 5)
    async with both_agents(run, "anthropic", MODEL) as agents:
        for mix in MIXES[:1] if run.quick else MIXES:
            is_usual = mix is MIXES[0]
            scripts = [draw(mix, seed, count) for seed in range(run.rounds_for(3 if is_usual else 1))]
            title = f"{count} turns, {mix.name}"
            ours, theirs = [
                _series(name, [await price(agent, steps) for steps in scripts])
                for name, agent in agents.items()
            ]
            run.series += [(title, series) for side in (ours, theirs) for series in side.values()]
            run.report(
                Row(f"Cents for {title}", ours["cents"], theirs["cents"], Better(2) if is_usual else None),
                Row(f"Wait for summaries in {title}", ours["wait"], theirs["wait"], Zero()),
            )


async def price(agent: Agent, steps: list[Step]) -> PricingServer:
    """Play the steps to the agent. Returns the server, which holds the bill."""
    async with PricingServer(steps) as server:
        await agent(server.url)
    expect(server.refusals, [], "What the server refused")
    expect(server.finished, True, "Whether the script reached its end")
    return server


def _series(name: str, bills: list[PricingServer]) -> dict[str, Series]:
    """Each with a round for each seed."""
    counts: dict[str, list[float]] = {
        "cents": [round(100 * bill.dollars, 1) for bill in bills],
        "outputs fetched again": [bill.fetches for bill in bills],
        "summaries": [bill.summaries for bill in bills],
        "tokens in the largest request": [bill.largest_request for bill in bills],
    }
    series = {what: Series(f"{name}: {what}", "count", [[n] for n in each]) for what, each in counts.items()}
    return {**series, "wait": Series(f"{name}: wait", "seconds", [[bill.waited] for bill in bills])}
