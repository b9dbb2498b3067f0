import asyncio
import time

import pytest

from harness import Hooks, images
from harness.batch.models import AdapterPool
from harness.llm.types import Request, Text, UserMessage
from harness.sandbox.engines.docker.daemon import Daemon
from harness.testing.model import ScriptedModel
from harness.testing.servers import ChatServer, HttpFault
from tests import foreign_images
from tests.batch.parts import latest, obey, run, task
from tests.images.registries import registry


async def test_a_rate_limit_on_one_model_holds_back_the_others():
    request = Request("", (), (UserMessage(parts=(Text(text="Hello"),)),), "")
    models, limited = AdapterPool(), asyncio.Event()
    async with ChatServer(["Warm.", HttpFault(429, retry_after=0.5), "Yes.", "Yes."]) as server:
        one, other = (models.of(task("t", "p", f"openai-chat:{name}", base_url=server.url)) for name in "ab")
        await other.complete(request, lambda _: None)
        first = asyncio.create_task(one.complete(request, lambda _: limited.set()))
        await limited.wait()
        began = time.monotonic()
        await other.complete(request, lambda _: None)
        assert time.monotonic() - began > 0.25
        await first
        await models.aclose()


@pytest.mark.slow
async def test_images_are_pulled_once_each_and_no_more_at_once_than_the_cap(tmp_path, results):
    order = []

    def progress(report):
        if report.task.startswith("Pulling") and not report.total:
            with Daemon.find().session() as api:
                order.append(sum(bool(api.images(name)) for name in names))

    with registry(tmp_path) as address, Daemon.find().session() as api:
        names = [images.push(api, foreign_images.busybox(), f"{address}/task-{n}:1") for n in range(3)]
        for name in names:
            api.remove_image(name)
        try:
            model = ScriptedModel(obey)
            tasks = [task(str(n), "true", model, image=name) for n, name in enumerate(names * 2)]
            await run(results, tasks, parallel=6, pulls=1, hooks=Hooks(progress))
        finally:
            for name in filter(api.images, names):
                api.remove_image(name)
    assert order == [0, 1, 2]
    assert [result.status for result in latest(results).values()] == ["finished"] * 6
