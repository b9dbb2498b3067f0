"""From nothing to a first result, cold and from a pool; and the memory of an idle sandbox."""

import asyncio
import time

from benchmarks.peers import docker, swe_rex
from benchmarks.rows import Better, Row, Within
from benchmarks.run import Run
from harness import Sandbox, SandboxPool, SandboxSpec
from harness.bench.probes import Shell, command, first_result, in_sandbox
from harness.bench.sampling import Probe
from harness.sandbox.engine import NAME_PREFIX


async def measure(run: Run) -> None:
    title = "Start to first result"
    async with SandboxPool(run.image, size=1) as pool:
        sides = {
            "Farhand": first_result(SandboxSpec(image=run.image)),
            "SandboxPool": _warm(pool),
            "SWE-ReX": _swe_rex(run.image, eager=False),
            "SWE-ReX, polled every 5 ms": _swe_rex(run.image, eager=True),
            "docker run -d, exec": docker.run_then_exec(run.image),
            "docker run": docker.run_once(run.image),
        }
        got = await run.compare(sides, 7, of=title)
    run.report(
        Row(title, got["Farhand"], got["SWE-ReX"], Better(2.5), headline=True),
        Row(title, got["Farhand"], got["SWE-ReX, polled every 5 ms"]),
        Row(title, got["Farhand"], got["docker run -d, exec"], Within(1.15)),
        Row(
            "First result from a warm pool", got["SandboxPool"], got["docker run"], Better(30), headline=True
        ),
    )
    await _memory(run)


async def _memory(run: Run) -> None:
    async def at_rest(shell: Shell, container: str) -> dict[str, float]:
        for _ in range(10):
            await command(shell)()
        await asyncio.sleep(0 if run.quick else 1)
        return await docker.memory(container)

    async def ours() -> dict[str, float]:
        async with Sandbox.open(run.image) as box:
            return await at_rest(in_sandbox(box), NAME_PREFIX + box.id)

    async def theirs() -> dict[str, float]:
        async with swe_rex.server(run.image) as rex:
            return await at_rest(rex.shell, rex.container_name)

    title = "Idle memory"
    got = await run.compare({"Farhand": ours, "SWE-ReX": theirs}, 2, of=title, unit="bytes", warm_up=False)
    run.report(
        Row(title, got["Farhand: docker stats"], got["SWE-ReX: docker stats"], Better(2), headline=True),
        Row(f"{title}, anonymous pages only", got["Farhand: anonymous"], got["SWE-ReX: anonymous"]),
    )


def _swe_rex(image: str, *, eager: bool) -> Probe:
    async def probe() -> float:
        began = time.perf_counter()
        async with swe_rex.server(image, eager=eager) as rex:
            await command(rex.shell)()
            return time.perf_counter() - began

    return probe


def _warm(pool: SandboxPool) -> Probe:
    async def probe() -> float:
        began = time.perf_counter()
        async with pool.take() as box:
            await command(in_sandbox(box))()
            seconds = time.perf_counter() - began
        await pool.fill()
        return seconds

    return probe
