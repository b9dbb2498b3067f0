"""The operations that benchmarks time. Each probe checks its result once its clock has stopped."""

import asyncio
import io
import itertools
import random
from collections.abc import Awaitable, Callable

import docker
from PIL import Image, ImageDraw

from harness.bench.sampling import Probe, Stopwatch, expect
from harness.sandbox import Sandbox, SandboxSpec
from harness.sandbox.engines.docker.engine import DockerEngine
from sandbox_agent.wire import sandbox_pb2 as wire

Shell = Callable[[str], Awaitable[bytes]]
"""Runs a script somewhere, and returns what it printed."""

PAUSE = 0.01
CROWD = 32

_numbers = itertools.count()


def question() -> tuple[str, bytes]:
    """A script that was never run before and that takes a shell to answer, and its answer."""
    number = next(_numbers)
    return f"echo $(({number} + 1))", b"%d\n" % (number + 1)


def in_sandbox(box: Sandbox) -> Shell:
    """A `Shell` that runs scripts in a sandbox."""

    async def shell(script: str) -> bytes:
        return (await box.run(script)).stdout

    return shell


def docker_exec(engine: DockerEngine, container: str, program: str = "bash") -> Shell:
    """A `Shell` that uses docker-py's exec. It skips the exit code, which would take one more request."""

    def execute(api: docker.APIClient, script: str) -> bytes:
        output: bytes = api.exec_start(api.exec_create(container, [program, "-c", script])["Id"])
        return output

    return lambda script: engine.daemon.call(execute, script)


def command(shell: Shell) -> Probe:
    """Times the round trip of one command."""

    async def probe() -> float:
        script, answer = question()
        with Stopwatch() as watch:
            printed = await shell(script)
        expect(printed, answer, "A command's output")
        return watch.seconds

    return probe


def crowd(shell: Shell, each: int) -> Probe:
    """Measures commands a second, with `CROWD` callers that run `each` commands one after another."""
    one = command(shell)

    async def caller() -> None:
        for _ in range(each):
            await one()

    async def probe() -> float:
        with Stopwatch() as watch:
            await asyncio.gather(*(caller() for _ in range(CROWD)))
        return CROWD * each / watch.seconds

    return probe


def ping(box: Sandbox) -> Probe:
    """Times an operation that does nothing, with all of an operation's bookkeeping."""

    async def probe() -> float:
        with Stopwatch() as watch:
            result = await box.perform(wire.Operation(ping=wire.Ping()))
        expect(result.WhichOneof("kind"), "done", "A ping's result")
        return watch.seconds

    return probe


def first_result(spec: SandboxSpec) -> Probe:
    """Times the start of a sandbox and its first command. Its removal is not timed."""

    async def probe() -> float:
        with Stopwatch() as watch:
            box = await Sandbox.create(spec)
        try:
            return watch.seconds + await command(in_sandbox(box))()
        finally:
            await box.destroy()

    return probe


def view(box: Sandbox, path: str, size: tuple[int, int]) -> Probe:
    """Times `view_image` on a picture of this size."""

    async def probe() -> float:
        with Stopwatch() as watch:
            picture = await box.view_image(path)
        expect_picture(picture.data, size)
        return watch.seconds

    return probe


def expect_picture(data: bytes, size: tuple[int, int]) -> None:
    """Raise WrongResultError unless `data` is a picture of this size."""
    with Image.open(io.BytesIO(data)) as image:
        expect(image.size, size, "A picture's size")


PLOT_SIZE = (640, 480)


def plot() -> bytes:
    """A small PNG, such as a plotting library makes."""
    image = Image.new("RGB", PLOT_SIZE, "white")
    draw, height = ImageDraw.Draw(image), random.Random(0).randrange
    for colour in ("navy", "crimson", "darkgreen"):
        draw.line([(x, height(40, 440)) for x in range(40, 600, 20)], colour, width=2)
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()
