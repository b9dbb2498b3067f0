"""Watches, with the kernel's real events."""

import asyncio
import os
import secrets
from contextlib import closing
from pathlib import Path

import pytest

from harness.sandbox import FileEvent, OperationError
from sandbox_agent.operations.inotify import TreeWatcher
from sandbox_agent.wire import sandbox_pb2 as wire


@pytest.fixture
async def folder(box):
    await box.make_folder(path := f"/tmp/{secrets.token_hex(6)}")
    return path


async def changes_of(script, box, folder, watch):
    """What the watch reports of a script, with paths relative to the folder."""
    assert (await box.run(f"{script} && mkdir END && rmdir END", cwd=folder)).exit_code == 0
    seen = []
    async for event in watch:
        paths = [path.removeprefix(f"{folder}/") for path in (event.old_path, event.path) if path]
        if paths != ["END"]:
            seen.append(" ".join([event.kind, *paths]))
        elif event.kind == "removed":
            break
    return seen


async def test_each_kind_of_change_is_reported_in_order(box, folder):
    script = r"echo 1 >a && chmod 600 a && mv a $'b\n\xff' && rm b* && mkdir d && : >d/unseen"
    async with box.watch(folder) as watch:
        assert await changes_of(script, box, folder, watch) == [
            "created a",
            "modified a",
            "attributes a",
            "renamed a b\n\udcff",
            "removed b\n\udcff",
            "created d",
        ]
    assert [event async for event in watch] == []


async def test_a_recursive_watch_follows_folders_as_they_come_move_and_leave(box, folder):
    await box.make_folder(f"{folder}/old/deep")
    async with box.watch(folder, recursive=True) as watch:

        def after(script):
            return changes_of(script, box, folder, watch)

        assert await after(": >old/deep/a") == ["created old/deep/a"]
        assert set(await after("mkdir -p x/y && : >x/y/z")) == {"created x", "created x/y", "created x/y/z"}
        assert await after("mv old x/new && rm x/new/deep/a") == ["renamed old x/new", "removed x/new/deep/a"]
        assert await after(f"mv x/y {folder}.out && rm {folder}.out/z") == ["removed x/y"]


async def test_a_watched_file_is_followed_when_it_is_replaced(box, folder):
    async with box.watch(folder) as whole:
        await box.write_file(path := f"{folder}/file", "1")
        async with box.watch(path) as watch:
            await box.run("echo >other; mv other file; rm file", cwd=folder)
            assert [await anext(watch) for _ in range(2)] == [
                FileEvent("created", path),
                FileEvent("removed", path),
            ]
        await box.remove(folder)
        assert [event async for event in whole][-1] == FileEvent("removed", folder, is_folder=True)
    with pytest.raises(FileNotFoundError, match=folder):
        await box.watch(folder)


def test_an_overflow_is_reported_and_folders_that_it_hid_are_watched(inside):
    queue = int(Path("/proc/sys/fs/inotify/max_queued_events").read_text())
    files = [inside / "a", inside / "b"]
    with closing(TreeWatcher(recursive=True)) as watcher:
        watcher.begin(os.fsencode(inside))
        for number in range(queue + 2):
            files[number % 2].touch()
        (inside / "hidden").mkdir()
        while (changes := list(watcher.read()))[-1].kind != wire.CHANGE_KIND_OVERFLOW:
            assert changes
        (inside / "hidden/new").mkdir()
        assert [change.path for change in watcher.read()] == [b"hidden/new"]


@pytest.mark.slow
async def test_one_watch_too_many_is_refused_until_another_is_closed(box, folder):
    watches = [await box.watch(folder) for _ in range(64)]
    try:
        with pytest.raises(OperationError, match="64 watches are open"):
            await box.watch(folder)
        await watches.pop().aclose()
        watches.append(await box.watch(folder))
    finally:
        await asyncio.gather(*(watch.aclose() for watch in watches))
