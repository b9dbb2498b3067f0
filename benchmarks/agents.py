"""Runs Farhand and mini-swe-agent as whole processes, against a model's server in this one."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

from benchmarks.peers import install
from benchmarks.programs import FARHAND, output
from benchmarks.run import PROJECT, Run
from harness import Sessions
from harness.concurrency import in_thread

Agent = Callable[[str], Awaitable[bytes]]
"""Runs one whole session, given the server's URL."""

_TASK = "Do as the script says."


@asynccontextmanager
async def both_agents(run: Run, wire: str, model: str) -> AsyncIterator[dict[str, Agent]]:
    python = install.environment("mini-swe-agent", install.MINI_SWE_AGENT) / "bin" / "python"
    script = PROJECT / "benchmarks" / "peers" / "mini_swe_agent.py"
    mini = [python, "-P", script, f"{wire.removesuffix('-chat')}/{model}", run.image, _TASK]
    farhand = [FARHAND, "run", _TASK, "--model", f"{wire}:{model}", "--image", run.image, "--base-url"]
    project = run.scratch / "project"
    project.mkdir()
    (project / "README.md").write_text("A project.\n")
    try:
        yield {
            "Farhand": partial(run_agent, project, farhand),
            "mini-swe-agent": partial(run_agent, project, mini),
        }
    finally:
        # A session keeps its container, stopped, for a resume.
        async with Sessions() as sessions:
            for info in await sessions.store.sessions():
                await sessions.remove(info.id, force=True)


async def run_agent(project: Path, words: Sequence[object], url: str) -> bytes:
    settings = {"MSWEA_SILENT_STARTUP": "1", "MSWEA_GLOBAL_CONFIG_DIR": str(project.with_name("mini"))}
    env = {"OPENAI_API_KEY": "unused", "ANTHROPIC_API_KEY": "unused", **settings, **install.OFFLINE}
    return await in_thread(output, *map(str, words), url, cwd=project, env=env)
