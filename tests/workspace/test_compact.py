"""Storage follows the change, and compacting it loses nothing."""

import os
import random
import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.workspace import WorkspaceError
from harness.workspace.git import Git
from harness.workspace.store import compaction
from harness.workspace.store.layout import Layout
from harness.workspace.store.repository import Repository
from tests.workspace.projects import write

BIG = 3 << 20


class Growing:
    """A workspace with one file, which gets a checkpoint after each append."""

    def __init__(self, project, create, size):
        self.file = write(project, {"log": random.Random(0).randbytes(size)}) / "log"
        self.workspace = create(project)
        self.repository = Layout(self.workspace.folder).repository
        self.latest = self.workspace.baseline

    def append(self, **options):
        with self.file.open("a") as file:
            file.write("one more line\n")
        self.latest = self.repository.commit(self.latest, {b"log": bytes(self.file)}, **options)

    def files(self):
        return {path for path in (self.repository.folder / "objects").rglob("*") if path.is_file()}

    def drafts(self):
        return [*self.workspace.folder.rglob("tmp_*"), *self.workspace.folder.rglob("fast_import*")]


@pytest.fixture
def growing(project, create):
    return lambda size: Growing(project, create, size)


def all_objects(repository):
    repository.git("fsck", "--no-dangling")
    return repository.git("cat-file", "--batch-all-objects", "--batch-check")


@pytest.mark.parametrize("size", [BIG, pytest.param(20_000_000, marks=pytest.mark.slow)])
def test_appends_to_a_large_file_are_stored_as_two_copies(growing, size):
    log = growing(size)
    for _ in range(12 if size > BIG else 4):
        log.append()
        log.repository.compact()
    assert sum(path.stat().st_size for path in log.files()) < 2.1 * size
    with log.repository.reading() as blobs:
        assert blobs.read(f"{log.latest}:log".encode()) == log.file.read_bytes()


def test_many_turns_leave_few_files_and_every_object(growing, monkeypatch):
    monkeypatch.setattr(compaction, "MAX_LOOSE_OBJECTS", 8)
    log, commits = growing(100), []
    for turn in range(60):
        log.append(packed=turn > 30)
        commits.append(
            log.repository.commit_entries(None, {}, message=b"%d" % turn) if turn < 30 else log.latest
        )
        log.repository.compact()
        assert len(log.files()) < 32
    assert all(commit.encode() in all_objects(log.repository) for commit in commits[::10])
    assert all_objects(log.repository).count(b" commit ") == 1 + 60 + 30


def test_an_ordinary_turn_starts_no_process(growing, monkeypatch):
    log = growing(BIG)
    log.append()
    log.append()
    log.repository.compact()
    log.repository.commit_entries(log.latest, {b"log": None})
    monkeypatch.setattr(Git, "start", lambda *arguments, **streams: pytest.fail("git was started"))
    log.repository.compact()


def test_what_other_sessions_share_is_left_alone(growing, create, project, tmp_path):
    log = growing(BIG)
    log.append(packed=True)
    log.append()
    log.workspace.fork(tmp_path / "fork")
    shared = {path for path in log.files() if path.stat().st_size > BIG}
    log.append()
    log.append()
    log.repository.compact()
    assert len(shared) == 3
    assert len({path for path in log.files() if path.stat().st_size > BIG} - shared) == 1
    assert shared <= log.files()


def test_the_next_session_still_shares_the_baseline(growing, create, project):
    log = growing(BIG)
    baseline = set(log.repository.packs.glob("*.pack"))
    log.append()
    log.append()
    log.repository.compact()
    create(project)
    assert [pack.stat().st_nlink for pack in baseline] == [2]


@pytest.mark.parametrize("step", [1, 2, 3, 4, 7])
def test_a_kill_at_any_step_loses_nothing_and_is_cleared_up(growing, step):
    log = growing(100)
    log.append(packed=True)
    log.append()
    before = all_objects(log.repository)
    program = """if True:
        import itertools, os, pathlib, sys
        from harness.workspace.store import compaction
        from harness.workspace.store import repository
        compaction.MAX_LOOSE_OBJECTS, steps = 0, itertools.count(1)
        def watch(event, _):
            if event in ("os.rename", "os.remove") and next(steps) == int(sys.argv[2]):
                os._exit(9)
        sys.addaudithook(watch)
        repository.Repository(pathlib.Path(sys.argv[1])).compact()
    """
    command = [sys.executable, "-c", program, log.repository.folder]
    assert subprocess.run([*command, str(step)]).returncode == 9
    assert (all_objects(log.repository), bool(log.drafts())) == (before, True)
    for path in log.workspace.folder.rglob("*"):
        os.utime(path, (0, 0))
    subprocess.run([*command, "0"], check=True)
    assert (all_objects(log.repository), log.drafts()) == (before, [])
    assert len(list(log.repository.packs.glob("*.pack"))) == len(list(log.repository.packs.glob("*.idx")))


def test_a_write_that_finds_no_room_leaves_no_draft(growing, monkeypatch):
    log = growing(BIG)
    log.append()
    log.append()
    before, start = log.files(), Git.start

    def start_with_little_room(git, *arguments, **streams):
        process = start(git, *arguments, **streams)
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        return process

    monkeypatch.setattr(Git, "start", start_with_little_room)
    with pytest.raises(WorkspaceError):
        log.append()
    log.repository.compact()
    assert (log.files(), log.drafts()) == (before, [])


def test_a_draft_that_this_process_is_writing_stays(growing):
    log = growing(100)
    write(log.workspace.folder, {"tmp_staging/file": ""})
    log.repository.compact()
    assert len(log.drafts()) == 1


def test_diffs_and_forks_go_on_meanwhile(growing, monkeypatch, tmp_path):
    monkeypatch.setattr(compaction, "MAX_LOOSE_OBJECTS", 0)
    log = growing(100)
    with ThreadPoolExecutor(1) as pool:
        for turn in range(12):
            log.append()
            patch = log.repository.patch(log.workspace.baseline, log.latest, "")
            compacting, copies = pool.submit(log.repository.compact), []
            while not copies or not compacting.done():
                copies.append(copy := Repository(tmp_path / f"{turn}-{len(copies)}"))
                copy.create(sharing=log.repository)
            for each in (log.repository, *copies[-3:]):
                assert each.patch(log.workspace.baseline, log.latest, "") == patch
            compacting.result()
