import asyncio
from contextlib import asynccontextmanager

import httpx2
import pytest
import uvicorn

from examples.service import MAX_COMMANDS_A_USER, MAX_SCRIPT_BYTES, create_app
from harness.sandbox import list_sandboxes, remove_sandbox

TOKENS = {"ada": "first-secret", "../bob": "second-secret"}
ADA, BOB = TOKENS.values()


@pytest.fixture
def serve(own_labels):
    """`async with serve(**settings) as run`, where `run(token, script)` posts to a real server."""

    @asynccontextmanager
    async def serving(**settings):
        app = create_app(TOKENS, labels=own_labels, **settings)
        config = uvicorn.Config(app, port=0, log_config=None, timeout_graceful_shutdown=5)
        server, listener = uvicorn.Server(config), config.bind_socket()
        listener.listen()
        running = asyncio.create_task(server.serve([listener]))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/run"
        try:
            async with httpx2.AsyncClient(trust_env=False, timeout=120) as client:
                yield lambda token, script: client.post(
                    url, content=script, headers={"Authorization": f"Bearer {token}"}
                )
        finally:
            server.should_exit = True
            await running
        assert await list_sandboxes(labels=own_labels) == []

    return serving


async def test_each_user_has_one_sandbox_and_sees_no_other(serve, own_labels):
    async with serve() as run:
        await asyncio.gather(*(run(ADA, "echo line >> notes") for _ in range(3)))
        assert (await run(ADA, "wc -l < notes")).json()["output"] == "3\n"
        assert (await run(BOB, "cat notes")).json()["exit_code"] == 1
        assert len(await list_sandboxes(labels=own_labels)) == 2


async def test_bad_requests_are_refused_before_any_sandbox_starts(serve, own_labels):
    async with serve() as run:
        assert (await run("ada", "true")).status_code == 401
        assert (await run(ADA, "#" * (MAX_SCRIPT_BYTES + 1))).status_code == 413
        assert (await run(ADA, b"\xff")).status_code == 400
        assert await list_sandboxes(labels=own_labels) == []


async def test_a_full_service_has_room_again_once_a_sandbox_has_been_idle(serve):
    async with serve(capacity=1, idle_seconds=0.5) as run:
        assert (await run(ADA, "true")).status_code == 200
        working = asyncio.create_task(run(ADA, "sleep 1; echo survived"))
        assert (await run(BOB, "true")).status_code == 503
        assert (await working).json()["output"] == "survived\n"
        async with asyncio.timeout(60):
            while (await run(BOB, "true")).status_code != 200:
                await asyncio.sleep(0.05)


async def test_a_user_runs_few_commands_at_once_and_is_told_of_a_lost_sandbox(serve, own_labels):
    async with serve() as run:
        await run(ADA, "touch old")
        calls = asyncio.as_completed([run(ADA, "sleep 600") for _ in range(MAX_COMMANDS_A_USER + 1)])
        assert (await next(calls)).status_code == 429
        (info,) = await list_sandboxes(labels=own_labels)
        await remove_sandbox(info.id)
        assert {(await call).status_code for call in calls} == {410}
        assert (await run(ADA, "ls")).json()["output"] == ""
