"""The state folder is on a small disk, which fills up."""

import contextlib
import os
import random
import re
import shutil
import subprocess

import pytest

from harness.session.errors import StoreFullError
from harness.session.items import RunEnded
from harness.session.sqlite import SqliteStore
from harness.session.summary import Summary
from harness.testing import bash
from harness.testing.stores import said
from tests.cli.driving import next_event, records, through

pytestmark = pytest.mark.slow


@pytest.fixture
def farhand_home(tmp_path, monkeypatch):
    (disk := tmp_path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=48m,mode=700", "tmpfs", disk], check=True)
    monkeypatch.setenv("FARHAND_HOME", str(disk))
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def fill(disk):
    with contextlib.suppress(OSError), open(disk / "filler", "ab", buffering=0) as filler:
        while True:
            filler.write(bytes(1 << 16))


def litter(*folders):
    return [path for folder in folders for name in ("tmp_*", ".farhand*") for path in folder.rglob(name)]


def test_sessions_can_be_read_applied_and_removed(farhand, model, farhand_home, project):
    server = model(bash("echo two >>notes.txt"), "Done.", bash("echo new >new.txt"), "Done.")
    for session in ("a", "b"):
        farhand("run", "Go", "--session", session, *through(server))

    def on_full_disk(*words, status=0):
        fill(farhand_home)
        return farhand(*words, status=status)

    assert [each["id"] for each in records(on_full_disk("sessions", "--json").out)] == ["b", "a"]
    assert "+two" in on_full_disk("diff", "a").out
    assert "notes.txt" in on_full_disk("diff", "a", "--stat").out
    assert "echo two" in on_full_disk("show", "a").out
    on_full_disk("show", "a", "--html", project.parent / "page.html")
    for words in (
        ("run", "Go", *through(server)),
        ("resume", "a", "More"),
        ("fork", "a"),
        ("send", "a", "Hi"),
    ):
        assert re.search("full disk|No space left", on_full_disk(*words, status=1).err)
    assert "not applied" in on_full_disk("rm", "a", status=1).err

    on_full_disk("apply", "a")
    assert (project / "notes.txt").read_text() == "one\ntwo\n"
    on_full_disk("rm", "a")
    on_full_disk("rm", "--force", "b")

    assert farhand("sessions").out == ""
    assert litter(farhand_home, project) == list(farhand_home.glob("workspaces/*")) == []
    assert farhand.containers() == []


def test_a_run_that_meets_it_says_so_and_resumes_once_there_is_room(farhand, model, farhand_home, project):
    waits = (
        "until [ -e /tmp/go ]; do sleep 0.02; done; head -c 3000000 /dev/urandom >big; echo ran >>notes.txt"
    )
    server = model(bash("echo two >>notes.txt"), bash(waits), "Done.", "Done.")
    running = farhand.start("run", "Go", "--session", "s", "--json", *through(server))
    for _ in range(2):
        next_event(running, "call_began")

    fill(farhand_home)
    farhand("sandbox", "cp", "notes.txt", "s:/tmp/go")

    complaint = running.communicate(timeout=120)[1].decode()
    assert (running.returncode, "Traceback" in complaint) == (1, False), complaint
    assert "is on a full disk. Nothing stored was harmed." in complaint
    assert litter(farhand_home) == []
    assert "head -c" in farhand("show", "s").out

    (farhand_home / "filler").unlink()
    farhand("resume", "s", "--apply")
    assert (project / "notes.txt").read_text() == "one\ntwo\nran\n"
    assert (project / "big").stat().st_size == 3_000_000


@pytest.mark.parametrize("where", ["in the project", "made by the agent"])
def test_files_that_do_not_fit_leave_nothing_half_written(farhand, model, farhand_home, project, where):
    if where == "in the project":
        (project / "big").write_bytes(random.Random(1).randbytes(6_000_000))
    server = model(bash("head -c 6000000 /dev/urandom >big"), "Done.", "Done.")
    fill(farhand_home)
    os.truncate(farhand_home / "filler", (farhand_home / "filler").stat().st_size - 4_000_000)

    output, complaint = farhand.start("run", "Go", *through(server)).communicate(timeout=120)

    assert re.search(b"disk|room", output + complaint), complaint
    assert b"Traceback" not in complaint
    assert litter(farhand_home) == []
    assert shutil.disk_usage(farhand_home).free > 2_000_000


async def test_with_no_reserve_a_removal_says_what_it_needs(farhand_home):
    async with contextlib.aclosing(SqliteStore()) as store:
        await store.create("a", folder="", items=said("first"), summary=Summary())
    store.path.with_name("reserve").unlink()
    fill(farhand_home)

    async with contextlib.aclosing(SqliteStore()) as store:
        with pytest.raises(StoreFullError, match="Free a few megabytes by other means"):
            await store.remove("a")
        assert await store.read("a") == said("first")
        os.truncate(farhand_home / "filler", (farhand_home / "filler").stat().st_size - 1_000_000)
        await store.remove("a")


@pytest.mark.parametrize("item_bytes", [2_000, 1_500_000])
async def test_a_history_far_larger_than_the_reserve_can_be_removed(farhand_home, item_bytes):
    rng, kept = random.Random(1), []
    async with contextlib.aclosing(SqliteStore()) as store:
        for name in ("big", "kept"):
            await store.create(name, folder="", items=[], summary=Summary())
        async with store.write("big") as big, store.write("kept") as other:
            with pytest.raises(StoreFullError):  # noqa: PT012 (either may be the one that does not fit)
                while True:
                    texts = [rng.randbytes(item_bytes // 2).hex() for _ in range(1 + 100_000 // item_bytes)]
                    await big.append([RunEnded(at=1, status="failed", reason=t) for t in texts], Summary())
                    await other.append(said(str(len(kept))), Summary())
                    kept.append(str(len(kept)))
    fill(farhand_home)

    async with contextlib.aclosing(SqliteStore()) as store:
        await store.remove("big")
        assert await store.read("kept") == said(*kept)
    assert store.path.stat().st_size < 1 << 20
