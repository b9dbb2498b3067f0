"""A host for the tests to kill. It runs a session whose commands count their own runs, until told to end."""

import asyncio
import contextlib
import os
import random
import signal
import socket
import sys
import uuid
from pathlib import Path

from harness import Agent, Mount, SandboxSpec, Sessions
from harness.testing import ScriptedModel, bash, reply


def cut_connections():
    """Shut down each connection that this process has made: all go to its sandbox or the engine."""
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{descriptor}").startswith("socket:"):
                with socket.socket(fileno=os.dup(int(descriptor))) as connection:
                    if connection.getpeername():
                        connection.shutdown(socket.SHUT_RDWR)


def counting_call():
    name = uuid.uuid4().hex
    pause = random.choice([0, 0.02, 0.3])
    return bash(f"echo ran >>/counts/{name}; sleep {pause}; echo done-{name}", wait=random.choice([0.01, 30]))


async def main(session, route, counts):
    async def script(request):
        await asyncio.sleep(0.03)
        return "Done." if (counts.parent / "end").exists() else reply(counting_call(), counting_call())

    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, cut_connections)
    async with Sessions() as sessions:
        resume = bool(await sessions.store.sessions())
    agent = Agent(
        ScriptedModel(script),
        session=session,
        resume=resume,
        sandbox=None if resume else SandboxSpec(route=route, mounts=[Mount(counts, "/counts")]),
        on_event=lambda event: print(event.type, flush=True),
    )
    return (await agent.run("Go.", id="task")).status != "finished"


if __name__ == "__main__":
    sys.exit(asyncio.run(main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))))
