import asyncio
import os
import random
import sqlite3
import sys
import threading
import zlib
from contextlib import aclosing, asynccontextmanager, closing

import pytest

from harness.errors import HarnessError, UsageError
from harness.session.errors import SessionBusyError, SessionExistsError, StoreError, UnknownFormatError
from harness.session.inputs import Say
from harness.session.items import Configured, RunStarted
from harness.session.sqlite import SqliteStore, database, schema, tables
from harness.session.store import Branch
from harness.session.summary import Summary
from harness.testing.stores import said

PRELUDE = """
import asyncio, sys
from harness.session.sqlite import SqliteStore
from harness.session.summary import Summary
async def main(store):
{}
asyncio.run(main(SqliteStore()))
"""


@asynccontextmanager
async def another_process(body):
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-c", PRELUDE.format(body), stdout=asyncio.subprocess.PIPE
    )
    try:
        yield process
    finally:
        if process.returncode is None:
            process.kill()
        await process.communicate()


@pytest.fixture
async def store():
    async with aclosing(SqliteStore()) as store:
        await create(store, "a", "first")
        yield store


async def create(store, name, *texts, branch=None):
    await store.create(name, folder="", items=said(*texts), summary=Summary(), branch=branch)


def sql(store, statement, *values):
    with closing(sqlite3.connect(store.path, isolation_level=None)) as connection:
        return connection.execute(statement, values).fetchall()


async def test_a_killed_writer_loses_no_commit_tears_none_and_frees_the_session_at_once(store):
    body = """
    from harness.session.items import RunStarted
    async with store.write("a") as writer:
        for turn in range(1, 10**6):
            await writer.append([RunStarted(at=turn)] * 3, Summary(turns=turn))
            print(turn, flush=True)
    """
    async with another_process(body) as process:
        while int(await process.stdout.readline()) < 20:
            pass
        assert (await store.info("a")).live
        with pytest.raises(SessionBusyError):
            await store.write("a").__aenter__()
        process.kill()
        confirmed = max([20, *map(int, (await process.communicate())[0].split())])
    info = await store.info("a")
    assert not info.live
    assert info.summary.turns >= confirmed
    await store.post("a", Say(text="to nobody"))
    async with store.write("a"):
        assert len(await store.read("a")) == 1 + 3 * info.summary.turns


async def test_mail_from_another_process_wakes_the_writer_with_no_polling(store, monkeypatch):
    looks = []
    look = tables.mail
    monkeypatch.setattr(tables, "mail", lambda *arguments: looks.append(1) or look(*arguments))
    body = """
    from harness.session.inputs import Say
    await store.post("a", Say(id="1", text="hello"))
    """
    async with store.write("a") as writer, another_process(body):
        assert await writer.mail(0, wait=True) == [Say(id="1", text="hello")]
    assert len(looks) <= 2


async def test_listing_imports_nothing_heavy(store):
    body = """
    print(len(await store.sessions()), *{"pydantic", "grpc", "google", "anyio"} & set(sys.modules))
    """
    async with another_process(body) as process:
        assert (await process.communicate())[0] == b"1\n"


async def test_many_may_open_a_new_store_at_once(tmp_path):
    stores = [SqliteStore(tmp_path) for _ in range(12)]
    await asyncio.gather(*(create(store, str(number)) for number, store in enumerate(stores)))
    assert len(await stores[0].sessions()) == 12
    await asyncio.gather(*(store.aclose() for store in stores))


@asynccontextmanager
async def slow_disk(store):
    """Holds the writing thread inside a commit until the block ends."""
    entered, finish = threading.Event(), threading.Event()
    store._database.write(lambda _: entered.set() or finish.wait())
    await asyncio.to_thread(entered.wait)
    try:
        yield
    finally:
        finish.set()


async def test_writes_that_queue_share_a_commit_and_reads_do_not_wait(store, monkeypatch):
    async with slow_disk(store):
        creating = asyncio.gather(*(create(store, str(number)) for number in range(100)))
        assert await store.read("a") == said("first")
        transactions = []
        monkeypatch.setattr(schema, "check_format", lambda *_: transactions.append(1) or 1)
    await creating
    assert len(transactions) <= 2  # One more if a connection had to be opened.


async def test_a_failed_write_takes_no_other_with_it(store):
    async with slow_disk(store):
        creating = asyncio.gather(*(create(store, name, name) for name in "bac"), return_exceptions=True)
        await asyncio.sleep(0)
    assert [type(outcome) for outcome in await creating] == [type(None), SessionExistsError, type(None)]
    assert [await store.read(name) for name in "abc"] == [said("first"), said("b"), said("c")]


async def test_an_append_that_outlives_its_cancelled_writer_keeps_the_lock(store, monkeypatch):
    entered, finish = threading.Event(), threading.Event()
    append = tables.append
    monkeypatch.setattr(tables, "append", lambda *a: (entered.set(), finish.wait(), append(*a)))

    async def write():
        async with store.write("a") as writer:
            await writer.append(said("late"), Summary())

    task = asyncio.create_task(write())
    await asyncio.to_thread(entered.wait)
    try:
        for _ in range(20):
            task.cancel()
            await asyncio.sleep(0)
        with pytest.raises(SessionBusyError):
            await store.write("a").__aenter__()
    finally:
        finish.set()
    await asyncio.wait([task])
    await create(store, "after it")
    async with store.write("a"):
        assert await store.read("a") == said("first", "late")


async def test_all_files_are_private_whatever_the_umask(tmp_path):
    umask = os.umask(0)
    try:
        async with aclosing(SqliteStore(tmp_path / "new")) as store:
            await create(store, "a")
            async with store.write("a"):
                modes = {path.name: path.stat().st_mode & 0o777 for path in tmp_path.rglob("*")}
    finally:
        os.umask(umask)
    assert modes["sessions.db-wal"] == 0o600
    assert set(modes.values()) == {0o600, 0o700}


async def test_forks_share_rows_which_go_with_the_last_that_needs_them(store):
    rng = random.Random(1)
    expected = {"a": said("first")}
    for step in map(str, range(120)):
        name = rng.choice(sorted(expected))
        if len(expected) > 1 and rng.random() < 0.45:
            await store.remove(name)
            del expected[name]
        else:
            length = rng.randint(0, len(expected[name]))
            await create(store, step, step + "x", step + "y", branch=Branch(name, length))
            expected[step] = expected[name][:length] + said(step + "x", step + "y")
        needed = {item.input.id for history in expected.values() for item in history}
        assert sql(store, "SELECT count(*) FROM items") == [(len(needed),)]
    assert {name: await store.read(name) for name in expected} == expected


async def test_removal_gives_the_space_back(store):
    await create(store, "big", "private " * 500_000)
    await store.remove("big")
    await store.aclose()
    assert store.path.stat().st_size < 100_000
    assert b"private" not in store.path.read_bytes()


async def test_the_file_itself_refuses_to_rewrite_history(store):
    with pytest.raises(sqlite3.IntegrityError, match="append-only"):
        sql(store, "UPDATE items SET body = ''")


@pytest.mark.parametrize("item", [RunStarted(at=float("inf")), Configured(at=1, settings={"a": "\ud800"})])
async def test_what_would_not_read_back_is_never_stored(store, item):
    async with store.write("a") as writer:
        with pytest.raises(UsageError, match="cannot be stored"):
            await writer.append([*said("second"), item], Summary())
    assert await store.read("a") == said("first")


async def test_a_folder_whose_name_is_not_utf8_is_kept(store):
    await store.create("b", folder="/caf\udce9", items=[], summary=Summary(title="\udce9"))
    assert (await store.info("b")).folder == "/caf\udce9"


async def test_a_newer_format_is_refused_and_left_as_it_is(store):
    sql(store, "PRAGMA user_version = 99")
    with pytest.raises(UnknownFormatError, match="format 99"):
        await create(store, "b")
    await store.aclose()
    before = store.path.read_bytes()
    async with aclosing(SqliteStore()) as later:
        with pytest.raises(UnknownFormatError, match="Upgrade"):
            await later.sessions()
    assert store.path.read_bytes() == before


async def test_a_migration_happens_whole_or_not_at_all(store, monkeypatch):
    await store.aclose()
    current, step = list(schema.MIGRATIONS), "ALTER TABLE sessions ADD COLUMN label TEXT"
    async with aclosing(SqliteStore()) as later:
        monkeypatch.setattr(schema, "MIGRATIONS", [*current, step, "DROP TABLE absent"])
        with pytest.raises(StoreError):
            await later.read("a")
        assert sql(store, "PRAGMA user_version") == [(len(current),)]
        monkeypatch.setattr(schema, "MIGRATIONS", [*current, step])
        assert await later.read("a") == said("first")
    assert sql(store, "SELECT label FROM sessions") == [(None,)]


@pytest.mark.parametrize(
    ("version", "body", "words"),
    [(99, b'{"kind":"run_started","at":1}', "version 99"), (1, b'{"kind":"dreamt","at":1}', "kind 'dreamt'")],
)
async def test_an_unknown_item_is_named_and_spoils_no_other_session(store, version, body, words):
    await create(store, "b", "fine")
    sql(
        store,
        "REPLACE INTO items VALUES (1, 0, ?, ?, ?)",
        *tables.Record(version, zlib.crc32(body), body).at(1, 0),
    )
    with pytest.raises(UnknownFormatError, match=words):
        await store.read("a")
    assert await store.read("b") == said("fine")


@pytest.mark.parametrize(
    "damage",
    [lambda data: data.replace(b"first", b"worst"), lambda data: data[:6000], lambda data: b"text" * 2000],
    ids=["changed text", "cut short", "overwritten"],
)
async def test_a_damaged_file_is_reported_and_left_as_it_is(store, damage):
    await store.aclose()
    damaged = damage(store.path.read_bytes())
    store.path.write_bytes(damaged)
    async with aclosing(SqliteStore()) as later:
        with pytest.raises(StoreError, match="damaged"):
            await later.read("a")
    assert store.path.read_bytes() == damaged


async def test_no_flipped_bit_gives_a_wrong_history_or_a_foreign_error(store):
    history = [str(number) for number in range(5)]
    await create(store, "b", *history)
    await store.aclose()
    sound = store.path.read_bytes()
    rng = random.Random(1)
    refused = 0
    for offset in rng.sample([offset for offset, byte in enumerate(sound) if byte], 300):
        flipped = sound[offset] ^ 1 << rng.randrange(8)
        store.path.write_bytes(sound[:offset] + bytes([flipped]) + sound[offset + 1 :])
        async with aclosing(SqliteStore()) as later:
            try:
                await later.sessions()
                assert await later.read("b") == said(*history)
            except HarnessError:
                refused += 1
    assert refused > 30


async def test_another_programs_database_is_not_touched(tmp_path):
    async with aclosing(SqliteStore(tmp_path)) as store:
        store.path.parent.mkdir()
        sql(store, "CREATE TABLE theirs (x)")
        with pytest.raises(StoreError, match="another program"):
            await store.sessions()


async def test_a_full_database_refuses_only_what_does_not_fit(store, monkeypatch):
    monkeypatch.setattr(database, "_SETTINGS", database._SETTINGS + "PRAGMA max_page_count = 50;")
    async with aclosing(SqliteStore()) as small, small.write("a") as writer:
        with pytest.raises(StoreError, match="full disk"):
            await writer.append(said("lost", "x" * 10**6), Summary(turns=9))
        assert (await small.info("a")).summary.turns == 0
        await writer.append(said("second"), Summary())
    assert await store.read("a") == said("first", "second")


async def test_a_write_that_the_system_cuts_short_harms_nothing(store):
    body = """
    import resource
    from harness.session.errors import StoreError
    from harness.session.items import RunEnded
    async with store.write("a") as writer:
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))
        try:
            await writer.append([RunEnded(at=1, status="failed", reason="x" * 500_000)], Summary())
        except StoreError as error:
            print(error)
    """
    async with another_process(body) as process:
        assert b"disk is not full" in (await process.communicate())[0]
    assert await store.read("a") == said("first")
    assert sql(store, "PRAGMA integrity_check") == [("ok",)]
