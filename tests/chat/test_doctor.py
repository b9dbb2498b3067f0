import re
import shutil

import pytest

from harness.doctor import ModelChoice, examine
from harness.llm.types import Answer
from harness.sandbox import SandboxSpec
from harness.testing import bash
from harness.testing.servers import ChatServer
from tests.cli.driving import records, through

KEY = "a-key-that-must-stay-secret"


def obedient(request):
    last = request.messages[-1].parts[-1]
    return last.content[0].text if isinstance(last, Answer) else bash(re.search("`(.*)`", last.text)[1])


async def diagnose(spec, server=None, **options):
    model = server and ModelChoice(server.model, server.url)
    return {each.subject: each async for each in examine(spec, model, **options)}


def test_a_sound_machine_and_model_pass_and_nothing_is_left(farhand, farhand_home):
    with ChatServer(obedient, key=KEY) as server:
        done = farhand("doctor", "--json", *through(server), OPENAI_API_KEY=KEY)
    found = {each["subject"]: each for each in records(done.out)}
    assert list(found) == ["git", "disk", "keys", "engine", "images", "route", "model"]
    assert found["model"]["status"] == found["route"]["status"] == "works"
    assert "OPENAI_API_KEY" in found["keys"]["detail"]
    assert KEY not in done.out + done.err
    assert farhand.containers() == []
    assert not list(farhand_home.glob("workspaces/*"))


def test_each_thing_that_is_missing_has_its_remedy(farhand, tmp_path):
    nowhere = {"PATH": str(tmp_path), "DOCKER_HOST": f"unix://{tmp_path}/none"}
    out = farhand("doctor", status=1, FARHAND_MODEL="anthropic:any", **nowhere).out
    assert re.search(r"fails +git .*install version", out)
    assert re.search(r"fails +keys .*Set ANTHROPIC_API_KEY", out)
    assert re.search(r"fails +engine .*Start it", out)
    assert re.search(r"skipped +route", out)


async def test_a_full_disk_fails(monkeypatch, tmp_path):
    usage = shutil.disk_usage(tmp_path)._replace(free=1_000_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    disk = (await diagnose(SandboxSpec(engine_options={"host": f"unix://{tmp_path}/none"})))["disk"]
    assert disk.status == "fails"
    assert "prune" in disk.remedy


@pytest.mark.slow
async def test_a_model_that_only_talks_fails_and_none_is_called_unasked(model):
    server = model("I ran it, and it printed 42.")
    assert "model" not in await diagnose(SandboxSpec(), server)
    assert server.requests == []
    found = (await diagnose(SandboxSpec(), server, try_model=True))["model"]
    assert found.status == "fails"
    assert "calls tools" in found.remedy


@pytest.mark.slow
async def test_a_refused_key_is_not_quoted(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with ChatServer([], key="another") as server:
        found = (await diagnose(SandboxSpec(), server, try_model=True))["model"]
    assert found.status == "fails"
    assert "OPENAI_API_KEY" in found.detail
    assert KEY not in found.detail


@pytest.mark.slow
async def test_an_image_that_cannot_be_had_is_named(dead_port):
    found = await diagnose(SandboxSpec(image=f"127.0.0.1:{dead_port}/missing:1"))
    assert (found["images"].status, found["route"].status) == ("fails", "skipped")
    assert "missing:1" in found["images"].detail
