"""`farhand bench`: times an image on an engine."""

from contextlib import aclosing
from typing import Annotated

import typer

from farhand.display import terminal
from farhand.display.live_area import LiveArea
from farhand.options.arguments import JsonLines
from farhand.options.groups import SandboxSpecOptions
from farhand.options.settings import with_settings


async def bench(
    options: SandboxSpecOptions,
    rounds: Annotated[int, typer.Option(min=1, metavar="N", help="More of them narrow the spread.")] = 5,
    as_json: JsonLines = False,
) -> None:
    """Time your own image and engine: commands, pictures, files and a sandbox's start.

    Each result is checked. In brackets is a 95% interval. On Docker, `docker exec` is timed too.

    Example:
      farhand bench --image my-project:dev
      farhand bench --route tunnel --rounds 20 --json
    """
    from harness import Sandbox
    from harness.bench import machine
    from harness.bench.series import significant
    from harness.bench.suite import COMMAND, DOCKER_EXEC, measure_sandbox

    spec, load = with_settings(options).sandbox_spec(), machine.load()
    with LiveArea() as live_area:
        box = await Sandbox.create(spec, hooks=live_area.hooks())
    try:
        setting = {"image": spec.image or "default", "engine": spec.engine, "route": box.route}
        setting |= {**machine.describe(), "load": f"{load:.2f}"}
        terminal.note("; ".join(f"{name}: {value}" for name, value in setting.items()))
        async with aclosing(measure_sandbox(box, rounds)) as measuring:
            found = {series.name: series async for series in measuring}
    finally:
        await box.destroy()

    if as_json:
        for series in found.values():
            terminal.stdout.print_json({**series.summary(), "setting": setting})
        return
    terminal.stdout.print_table(
        ("MEASURE", "P50", "P99", "SAMPLES"),
        ((name, s.show_spread("p50"), s.show_spread("p99"), str(s.count)) for name, s in found.items()),
    )
    if DOCKER_EXEC in found:
        ratio = significant(found[DOCKER_EXEC].value() / found[COMMAND].value())
        terminal.note(f"`docker exec` takes {ratio} times as long as a command.")
