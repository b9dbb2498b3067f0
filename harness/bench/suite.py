"""The measurements of `farhand bench`: commands, pictures, files and a start, for one image on one engine."""

import secrets
from collections.abc import AsyncGenerator

from harness.bench import probes
from harness.bench.sampling import Side, Stopwatch, expect, interleave, repeated
from harness.bench.series import Series
from harness.errors import UsageError
from harness.sandbox import Sandbox
from harness.sandbox.engine import NAME_PREFIX
from harness.sandbox.engines.docker.engine import find_docker

COMMAND = "Command, 10 ms pauses"
DOCKER_EXEC = "docker exec, 10 ms pauses"
_FILE_MIB = 32


async def measure_sandbox(box: Sandbox, rounds: int) -> AsyncGenerator[Series]:
    """Yields each series as it is done. It starts more sandboxes like `box`, and leaves none."""
    if not (program := box.environment.shell):
        raise UsageError("This image has no shell, and the commands that are timed are scripts.")
    shell = probes.in_sandbox(box)
    folder = f"/tmp/farhand-bench-{secrets.token_hex(4)}"
    trips: dict[str, Side] = {
        "Ping": repeated(probes.ping(box), 50),
        "Command, back to back": repeated(probes.command(shell), 50),
        COMMAND: repeated(probes.command(shell), 25, probes.PAUSE),
    }
    if docker := find_docker(box.spec.engine, box.spec.engine_options):
        execute = probes.docker_exec(docker, NAME_PREFIX + box.id, program)
        trips[DOCKER_EXEC] = repeated(probes.command(execute), 3, probes.PAUSE)
    others: dict[str, Side] = {
        "ViewImage, small PNG": repeated(probes.view(box, f"{folder}/plot.png", probes.PLOT_SIZE), 25),
        f"File of {_FILE_MIB} MiB": _there_and_back(box, f"{folder}/file"),
        "Start to first result": probes.first_result(box.spec),
    }
    crowd = {f"Commands, {probes.CROWD} at a time": probes.crowd(shell, 5)}
    try:
        await box.write_file(f"{folder}/plot.png", probes.plot())
        for sides in (trips, crowd, others):
            found = await interleave(sides, rounds, unit="a second" if sides is crowd else "seconds")
            for series in found.values():
                yield series
    finally:
        await box.run(["rm", "-rf", folder])  # On the host engine, it would outlast the sandbox.


def _there_and_back(box: Sandbox, path: str) -> Side:
    data = secrets.token_bytes(_FILE_MIB << 20)

    async def side() -> dict[str, float]:
        with Stopwatch() as writing:
            await box.write_file(path, data)
        with Stopwatch() as reading:
            back = await box.read_file(path)
        expect(back == data, True, "Whether a file came back whole")
        return {"in": writing.seconds, "out": reading.seconds}

    return side
