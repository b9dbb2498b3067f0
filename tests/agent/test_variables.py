"""No value of a sandbox's variable is stored, but for the typed ones in one private file."""

import base64
import json
import logging
import re
import secrets
from contextlib import closing

import docker
import pytest

from harness import Agent, SandboxSpec
from harness.agent.settings import Settings
from harness.sandbox import remove_sandbox
from harness.sandbox.private_folder import temporary_folder
from harness.session.errors import StoreError
from harness.session.items import Configured
from harness.session.summary import Summary
from harness.testing import ScriptedModel, bash
from harness.testing.servers import ChatServer
from tests import foreign_images
from tests.agent.watching import newest
from tests.cli.driving import Farhand, through

TYPED, PASSED, UNSTORED = (f"{kind}-{secrets.token_hex(8)}" for kind in ("typed", "passed", "unstored"))
ENV = {"DATABASE_URL": f"postgres://u:{TYPED}@db/x"}
# Reversed, since whatever a command prints is history.
SHOW = bash("""for v in "$DATABASE_URL" "$DB_PASS" "$GITHUB_PAT"; do
    r=; for ((i = ${#v} - 1; i >= 0; i--)); do r+=${v:i:1}; done; echo "$r"; done""")


def holders(value, *folders):
    """The files that hold a value, in the clear or inside a ticket."""
    found = []
    for path in (path for folder in folders for path in folder.rglob("*") if path.is_file()):
        data = path.read_bytes()
        tickets = [base64.urlsafe_b64decode(each) for each in re.findall(rb"farhand1\.([\w=-]+)", data)]
        if any(value.encode() in each for each in (data, *tickets)):
            found.append(path)
    return sorted(found)


async def seen_by(session, **options):
    """What a command of the session finds in the three variables."""
    model = ScriptedModel([SHOW, "Done."])
    await Agent(model, session=session, **options).run("Go.")
    return newest(model.requests[1])[::-1]


async def lose_sandbox(sessions, session, engine="host"):
    assert await remove_sandbox((await sessions.state(session)).sandbox.sandbox_id, engine)


async def test_a_typed_value_is_in_one_private_file_and_any_other_in_none(
    sessions, farhand_home, project, events, monkeypatch, caplog
):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("DB_PASS", PASSED)
    again = {"unstored_env": {"GITHUB_PAT": UNSTORED}, "on_event": events}
    spec = SandboxSpec(engine="host", env=ENV)

    first = await seen_by("s", sandbox=spec, workspace=project, pass_env=["DB_PASS"], **again)
    restarted = await seen_by("s", resume=True, **again)
    await lose_sandbox(sessions, "s")
    replaced = await seen_by("s", resume=True, **again)

    for value in (TYPED, PASSED, UNSTORED):
        assert all(value in seen for seen in (first, restarted, replaced))
        assert value not in caplog.text + "".join(event.model_dump_json() for event in events)
    assert (farhand_home / "store/sessions.db-wal").stat().st_size
    (engine,) = temporary_folder().glob(f"farhand-host-{(await sessions.state('s')).sandbox.sandbox_id}")
    (private,) = holders(TYPED, farhand_home, engine)
    assert (private.name, private.stat().st_mode & 0o777) == ("private.json", 0o600)
    assert holders(PASSED, farhand_home, engine) == holders(UNSTORED, farhand_home, engine) == []


async def test_a_fork_has_its_own_copy_and_removal_deletes_each(sessions, farhand_home, project):
    await seen_by("s", sandbox=SandboxSpec(engine="host", env=ENV), workspace=project)
    fork = await sessions.fork("s")
    assert [path.stat().st_nlink for path in holders(TYPED, farhand_home)] == [1, 1]

    await sessions.remove("s")
    assert TYPED in await seen_by(fork, resume=True)

    await sessions.remove(fork)
    assert holders(TYPED, farhand_home) == []


async def test_a_session_that_never_starts_leaves_no_value(sessions, farhand_home):
    with pytest.raises(Exception, match="cannot give you image"):
        await seen_by("s", sandbox=SandboxSpec(engine="host", image="any", env=ENV))
    assert holders(TYPED, farhand_home) == []


async def test_a_value_that_is_gone_is_named_and_not_taken_from_the_host(
    sessions, farhand_home, events, monkeypatch
):
    await seen_by("s", sandbox=SandboxSpec(engine="host", env=ENV), workspace=False, keep=False)
    monkeypatch.setenv("DATABASE_URL", PASSED)
    (private,) = holders(TYPED, farhand_home)

    private.write_text(private.read_text()[:-3])
    with pytest.raises(StoreError, match=r"private\.json is damaged") as damaged:
        await seen_by("s", resume=True)
    assert TYPED not in str(damaged.value)

    private.unlink()
    assert PASSED not in await seen_by("s", resume=True, on_event=events)
    assert "lack these variables, unset here: DATABASE_URL" in events.of("notice")[0].text


async def test_values_in_the_history_of_the_first_release_still_reach_a_resume_and_a_fork(
    sessions, monkeypatch
):
    monkeypatch.setenv("DB_PASS", PASSED)
    old = Settings(sandbox=SandboxSpec(engine="host", env=ENV), folder_name="s-0", pass_env=("DB_PASS",))
    stored = old.model_dump(mode="json", exclude={"env_names": True, "sandbox": {"remember_env"}})
    await sessions.store.create("s", folder="", items=[Configured(at=0, settings=stored)], summary=Summary())

    for _ in range(2):
        seen = await seen_by("s", resume=True, keep=False)
        assert TYPED in seen
        assert PASSED in seen

    assert TYPED not in json.dumps((await sessions.state("s")).settings)
    assert TYPED in await seen_by(await sessions.fork("s"), resume=True)


async def test_a_urls_login_is_in_no_file_and_its_query_only_in_the_private_one(sessions, farhand_home):
    with ChatServer(["One."]) as server:
        url = server.url.replace("//", f"//me:{PASSED}@") + f"?sig={TYPED}&api-key={UNSTORED}"
        spec = SandboxSpec(engine="host")
        await Agent(server.model, base_url=url, sandbox=spec, workspace=False, session="s").run("Go.")

    assert holders(PASSED, farhand_home) == holders(UNSTORED, farhand_home) == []
    assert [path.name for path in holders(TYPED, farhand_home)] == ["private.json"]
    recalled = Settings.recalled((await sessions.state("s")).settings).with_private()
    assert recalled.base_url == f"{server.url}?sig={TYPED}"
    assert recalled.changed(base_url="http://other/v1").with_private().base_url == "http://other/v1"


@pytest.mark.slow
def test_no_command_shows_or_stores_a_value(project, farhand_home, tmp_path):
    flags = ("--env", f"DATABASE_URL={ENV['DATABASE_URL']}", "--env", "DB_PASS")
    task = {"id": "one", "prompt": "Go", "workspace": str(project), "env": {"OTHER": TYPED}}
    (tmp_path / "tasks.jsonl").write_text(json.dumps(task))
    with closing(Farhand(project)) as farhand, ChatServer([SHOW, "Done.", SHOW, "Done."]) as server:
        farhand.env["DB_PASS"] = PASSED
        box = farhand("sandbox", "up", *flags, "--env", farhand.mark).out.strip()
        done = [
            farhand("run", "Go", "--json", "--session", "s", *flags, "--env", farhand.mark, *through(server)),
            farhand("batch", tmp_path / "tasks.jsonl", "--json", *through(server)),
            farhand("show", "s", "--json"),
            farhand("show", "s", "--html", tmp_path / "page.html"),
            farhand("sandbox", "list", "--json"),
        ]
        assert PASSED[::-1] in done[0].out
        assert not any(value in each.out + each.err for each in done for value in (TYPED, PASSED))
        assert holders(PASSED, farhand_home, tmp_path) == []
        kept = {path.name for path in holders(TYPED, farhand_home, tmp_path)}
        assert kept == {"private.json", "tasks.jsonl"}
        farhand("sandbox", "rm", box)


@pytest.mark.slow
async def test_no_setup_image_or_snapshot_holds_a_value(sessions, project, monkeypatch):
    monkeypatch.setenv("DB_PASS", PASSED)
    spec = SandboxSpec(image=foreign_images.busybox(), env={**ENV, "LD_LIBRARY_PATH": f"/{UNSTORED}"})
    model = ScriptedModel([bash("true"), "Done."])
    setup = f"touch /{secrets.token_hex(4)}"
    await Agent(model, session="s", sandbox=spec, workspace=project, pass_env=["DB_PASS"], setup=setup).run(
        "Go."
    )
    fork = await sessions.fork("s")

    with closing(docker.from_env().api) as api:
        container = api.inspect_container(f"farhand-{(await sessions.state('s')).sandbox.sandbox_id}")
        snapshot = (await sessions.state(fork)).settings["snapshot"]
        saved = [b"".join(api.get_image(image)) for image in (container["Image"], snapshot)]
        for session in (fork, "s"):
            await sessions.remove(session)
        api.remove_image(container["Image"])

    assert TYPED in json.dumps(container["Config"]["Env"])
    for text in (*saved, json.dumps(container["Config"]["Labels"]).encode()):
        assert not any(value.encode() in text for value in (TYPED, PASSED, UNSTORED))
