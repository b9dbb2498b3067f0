"""Runs Harbor's commands in one service, and stops a service."""

from collections.abc import Mapping, Sequence
from functools import partial

from harbor.environments.base import ExecResult, OutputCallback

from harness.images.definition import PYTHON, ROOT
from harness.integrations.harbor.streaming import run_streamed
from harness.sandbox import Sandbox
from harness.sandbox.commands import LARGEST_MAX_OUTPUT

_KILL_THE_REST = f"""\
import contextlib, os
assert open("/proc/1/cmdline").read().startswith("{ROOT}/"), "it shares its processes with something else"
with contextlib.suppress(ProcessLookupError):
    os.kill(-1, 9)
"""
"""Spares only PID 1, which is the agent. Its own Python runs this, since an image may have no `kill`."""


async def execute(
    box: Sandbox,
    command: str | Sequence[str],
    report: OutputCallback | None,
    *,
    cwd: str | None,
    env: Mapping[str, str] | None,
    timeout: int | None,
    user: str | int | None,
) -> ExecResult:
    """Run a command to its end. Raises RuntimeError at its timeout, as Harbor's Docker environment does."""
    run = partial(run_streamed, box, report=report) if report else partial(box.run)
    done = await run(
        command,
        cwd=cwd,
        env=env,
        user=None if user is None else str(user),
        timeout=timeout or None,
        max_output=LARGEST_MAX_OUTPUT,
    )
    await box.main.check()
    stdout, stderr = done.stdout.decode(errors="replace"), done.stderr.decode(errors="replace")
    if done.spawn_errno is not None:
        stderr = f"{done.spawn_error}\n"
    if done.timed_out:
        # Harbor would take a TimeoutError for the end of the whole phase's time.
        raise RuntimeError(f"Command timed out after {timeout} seconds")
    return ExecResult(stdout=stdout or None, stderr=stderr or None, return_code=done.exit_code)


async def end_processes(box: Sandbox) -> None:
    """End all that runs in a service, as `docker compose stop` does. Its agent stays, to hold the group."""
    await box.main.stop()
    done = await box.run([*PYTHON, "-c", _KILL_THE_REST], user="0", cwd="/")
    if done.exit_code:
        raise RuntimeError(f"The service could not be stopped: {done.stderr.decode(errors='replace')}")
