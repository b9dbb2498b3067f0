"""Every release opens what the first one stored. See format-1/README.md before changing this."""

from dataclasses import replace

import pytest

from harness import Agent, Sessions
from harness.context.builder import StandardBuilder
from harness.testing import ScriptedModel, bash
from tests.agent.watching import assert_each_extends_the_last, newest
from tests.session.samples import request_of, unpack, within


@pytest.fixture
def expected(tmp_path, monkeypatch):
    return unpack("format-1", tmp_path, monkeypatch)


@pytest.fixture
async def sessions(expected):
    async with Sessions() as sessions:
        yield sessions


async def test_its_sessions_list_show_and_diff_as_they_did(sessions, expected):
    infos = await sessions.store.sessions()

    assert [info.id for info in infos] == ["unfinished", "fork", "parent"]
    for info in infos:
        old, summary = expected[info.id], info.summary
        assert (info.parent, summary.status, summary.turns) == (old["parent"], old["status"], old["turns"])
        state = await sessions.state(info.id)
        assert summary.cost == state.spent.cost == old["cost"]
        assert within(
            old["events"], [event.model_dump(mode="json") for event in await sessions.events(info.id)]
        )
        assert (await sessions.workspace(info.id)).diff().decode() == old["patch"]
        request = StandardBuilder().build(state.context, "")
        assert replace(request, stable_prefixes=()) == request_of(old)  # That is only a hint for caches.


async def test_its_changes_apply(sessions, tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / "notes.txt").write_text("one\n")

    (await sessions.workspace("parent")).apply(into=project)

    assert (project / "notes.txt").read_text() == "one\ntwo\nthree\n"
    assert (project / "blob.bin").read_bytes() == b"\0\xff"


async def test_its_sessions_resume_and_fork(sessions, expected):
    async def resume(session):
        """They were made with `keep=False`, so no sandbox is left."""
        model = ScriptedModel([bash("cat notes.txt; git log --format=%s"), "Done."])
        assert (await Agent(model, session=session, resume=True).run()).status == "finished"
        return model.requests

    early = await sessions.fork("parent", at=1)
    parent, unfinished, forked = [await resume(session) for session in ("parent", "unfinished", early)]

    assert_each_extends_the_last([request_of(expected["parent"]), *parent])
    assert newest(parent[1]).startswith("one\ntwo\nthree\nBegin\n")
    assert_each_extends_the_last([request_of(expected["unfinished"]), *unfinished])
    assert "Interrupted, outcome unknown" in newest(unfinished[0])
    assert "Is it done?" in newest(unfinished[0])
    assert newest(forked[1]).startswith("one\ntwo\nBegin\n")
