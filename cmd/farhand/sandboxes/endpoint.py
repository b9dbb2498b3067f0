"""Serves a sandbox's gRPC endpoint from a process of its own, which ends when the sandbox does."""

import json
import os
import subprocess
import sys

from farhand.app.advice import advise
from farhand.app.interrupts import run_until_interrupted
from farhand.display import terminal
from harness.concurrency import in_thread
from harness.errors import HarnessError, set_advisor
from harness.sandbox import serve_endpoint


async def start(ticket: str, port: int) -> dict[str, object]:
    """Start the serving process, and return its endpoint, token file and pid.

    The ticket goes through a pipe, since every user can read a process's arguments.
    """
    server = subprocess.Popen(
        # -P keeps the current folder, which may be a project's, off the module path.
        [sys.executable, "-P", "-m", __name__, str(port)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    assert server.stdin is not None
    assert server.stdout is not None
    with server.stdin:
        server.stdin.write(ticket.encode())
    line = await in_thread(server.stdout.readline)
    answer: dict[str, object] = json.loads(line or '{"error": "Its process ended at once."}')
    if "error" in answer:
        raise HarnessError(f"The sandbox's endpoint could not be served. {answer['error']}")
    return answer


async def _serve(ticket: str, port: int) -> None:
    try:
        async with serve_endpoint(ticket, port=port) as endpoint:
            answer = {
                "endpoint": endpoint.address,
                "token_file": str(endpoint.token_file),
                "pid": os.getpid(),
            }
            terminal.stdout.print_json(answer)
            await endpoint.wait()
    except HarnessError as error:
        terminal.stdout.print_json({"error": str(error)})


if __name__ == "__main__":
    set_advisor(advise)
    run_until_interrupted(_serve(sys.stdin.read(), int(sys.argv[1])))
