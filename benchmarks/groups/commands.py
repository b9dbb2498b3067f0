"""A command's round trip, on both routes, beside SWE-ReX, docker exec and the floors."""

from contextlib import AsyncExitStack

from benchmarks.peers import docker, swe_rex
from benchmarks.peers.bare_grpc import bare_ping
from benchmarks.programs import bash_behind
from benchmarks.rows import Better, Row
from benchmarks.run import Run
from harness import Sandbox, SyncSandbox
from harness.bench.probes import CROWD, PAUSE, Shell, command, crowd, in_sandbox, ping
from harness.bench.sampling import Probe, Side, expect, repeated


async def measure(run: Run) -> None:
    async with AsyncExitStack() as stack:
        direct = await stack.enter_async_context(Sandbox.open(run.image))
        expect(direct.route, "direct", "The default route on this machine")
        tunnel = await stack.enter_async_context(Sandbox.open(run.image, route="tunnel"))
        rex = await stack.enter_async_context(swe_rex.server(run.image))
        shipped = await stack.enter_async_context(swe_rex.published_server(run.image))
        plain = stack.enter_context(docker.container(run.image))
        floor = await stack.enter_async_context(bare_ping(run.scratch / "echo"))

        servers = {"direct": in_sandbox(direct), "tunnel": in_sandbox(tunnel), "SWE-ReX": rex.shell}
        quick = {**servers, "bare spawn": bash_behind()}
        slow = {"docker exec, CLI": docker.exec_by_cli(plain), "docker-py": docker.exec_by_library(plain)}
        await _paused(run, {**quick, "SWE-ReX, published port": shipped.shell}, slow)
        await _with_a_program(run, {name: quick[name] for name in ("direct", "SWE-ReX")})
        await _back_to_back(run, quick)
        await _crowded(run, servers)
        await _pings(run, {"direct": ping(direct), "tunnel": ping(tunnel), "bare gRPC": floor})
        await _blocking(run, servers["direct"])


async def _blocking(run: Run, direct: Shell) -> None:
    """Last, since gRPC wakes every event loop that has used it for each message, which slows them all."""
    with SyncSandbox.open(run.image) as box:

        async def blocking(script: str) -> bytes:
            return box.run(script).stdout

        shells = {"SyncSandbox": blocking, "direct": direct}
        sides = {name: repeated(command(shell), run.pick(25, 3), PAUSE) for name, shell in shells.items()}
        got = await run.compare(sides, 8, of="Bash, 10 ms pauses, two event loops")
    run.report(Row("Bash, from code with no event loop", got["SyncSandbox"], got["direct"]))


async def _paused(run: Run, quick: dict[str, Shell], slow: dict[str, Shell]) -> None:
    counts = dict.fromkeys(quick, run.pick(25, 3)) | dict.fromkeys(slow, run.pick(2, 1))
    sides = {name: repeated(command(shell), counts[name], PAUSE) for name, shell in (quick | slow).items()}
    got = await run.compare(sides, 16, of="Bash, 10 ms pauses")
    direct, rex = got["direct"], got["SWE-ReX"]
    run.report(
        Row("Bash, direct, 10 ms pauses", direct, rex, Better(4), headline=True),
        Row("Bash, direct, 10 ms pauses, p99", direct, rex, Better(3), "p99"),
        Row("Bash, tunnel, 10 ms pauses", got["tunnel"], rex, Better(2), headline=True),
        Row("Bash, direct, 10 ms pauses", direct, got["docker-py"], Better(25), headline=True),
        Row("Bash, direct, 10 ms pauses", direct, got["docker exec, CLI"], Better(25)),
        Row("Bash, direct, 10 ms pauses", direct, got["SWE-ReX, published port"]),
        Row("Bash, direct, 10 ms pauses", direct, got["bare spawn"]),
    )


async def _with_a_program(run: Run, shells: dict[str, Shell]) -> None:
    """Most scripts start one, which costs both sides the same, and more than all the rest."""

    def side(shell: Shell) -> Side:
        return repeated(command(lambda script: shell(f"/bin/{script}")), run.pick(25, 3), PAUSE)

    title = "Bash that starts a program, 10 ms pauses"
    got = await run.compare({name: side(shell) for name, shell in shells.items()}, 8, of=title)
    run.report(Row(title, got["direct"], got["SWE-ReX"]))


async def _back_to_back(run: Run, shells: dict[str, Shell]) -> None:
    sides = {name: repeated(command(shell), run.pick(50, 3)) for name, shell in shells.items()}
    got = await run.compare(sides, 8, of="Bash, back to back")
    run.report(
        Row("Bash, direct, back to back", got["direct"], got["SWE-ReX"], headline=True),
        Row("Bash, tunnel, back to back", got["tunnel"], got["SWE-ReX"]),
        Row("Bash, direct, back to back, p99", got["direct"], got["SWE-ReX"], statistic="p99"),
        Row("Bash, direct, back to back", got["direct"], got["bare spawn"]),
    )


async def _crowded(run: Run, shells: dict[str, Shell]) -> None:
    title = f"Commands a second, {CROWD} at a time"
    sides = {name: crowd(shell, run.pick(8, 1)) for name, shell in shells.items()}
    got = await run.compare(sides, 5, of=title, unit="a second")
    run.report(Row(title, got["direct"], got["SWE-ReX"], headline=True))


async def _pings(run: Run, pings: dict[str, Probe]) -> None:
    sides = {name: repeated(probe, run.pick(100, 3)) for name, probe in pings.items()}
    got = await run.compare(sides, 8, of="Ping, back to back")
    run.report(*(Row(f"Ping, {route}", got[route], got["bare gRPC"]) for route in ("direct", "tunnel")))
