import gzip
import os
import subprocess
import tarfile
import threading

import pytest

from harness.errors import UsageError
from harness.sandbox import transfer
from sandbox_agent.shared.files.packing import pack
from tests.files.boxes import entry, folder_archive, make_project, snapshot, stream


async def test_folder_goes_in_and_comes_out_the_same(local, inside, tmp_path):
    project = make_project(tmp_path / "project")
    for _ in range(2):
        await local.upload(project, "a/copy")
        await local.download("a/copy", tmp_path / "back")
        assert snapshot(inside / "a/copy") == snapshot(tmp_path / "back") == snapshot(project)


async def test_tar_reads_our_archives_and_we_read_its(local, inside, tmp_path):
    project = make_project(tmp_path / "project")
    (tmp_path / "out").mkdir()
    subprocess.run(["tar", "-xC", tmp_path / "out"], input=b"".join(pack(str(project))), check=True)
    assert snapshot(tmp_path / "out") == snapshot(project)
    for kind in ("gnu", "pax"):
        made = subprocess.check_output(["tar", f"--format={kind}", "-cC", project, "."])
        await transfer.send_archive(local, stream(made, 70_001), kind)
        assert snapshot(inside / kind) == snapshot(project)


@pytest.mark.parametrize("size", [3, 2_000_000])
async def test_single_file_goes_to_a_path_or_into_a_folder(local, inside, tmp_path, size):
    data = os.urandom(size)
    (tmp_path / "tool").write_bytes(data)
    (tmp_path / "tool").chmod(0o755)
    for destination in ("bin/renamed", "bin", "new/"):
        await local.upload(tmp_path / "tool", destination)
        await local.download(inside / "bin/renamed", f"{tmp_path}/out/{destination}")
    for root, name in ((inside, "tool"), (tmp_path / "out", "renamed")):
        for path in (root / "bin/renamed", root / "bin" / name, root / "new" / name):
            assert (path.read_bytes(), path.stat().st_mode & 0o777) == (data, 0o755)


async def test_folder_holding_one_file_of_its_own_name_is_still_a_folder(local, inside, tmp_path):
    await local.write_file("x/x", b"1")
    await local.download("x", tmp_path / "got")
    assert (tmp_path / "got/x").read_bytes() == b"1"


async def test_missing_source_makes_nothing(local, inside, tmp_path):
    with pytest.raises(FileNotFoundError):
        await local.download("absent", tmp_path / "got")
    with pytest.raises(FileNotFoundError):
        await local.upload(tmp_path / "absent", "got")
    with pytest.raises(FileNotFoundError):
        await transfer.list_files(local, "absent")
    assert not os.listdir(tmp_path) + os.listdir(inside)


async def test_fifo_in_a_folder_is_left_out(local, inside, tmp_path):
    os.mkfifo(inside / "pipe")
    (inside / "file").touch()
    await local.download(".", tmp_path)
    assert os.listdir(tmp_path) == ["file"]


async def test_upload_follows_a_link_to_a_folder_and_never_removes_a_folder(local, inside):
    (inside / "usr/bin").mkdir(parents=True)
    (inside / "bin").symlink_to("usr/bin")
    await transfer.send_archive(local, stream(folder_archive(entry("bin/tool", b"x"))), ".")
    with pytest.raises(IsADirectoryError, match="/usr"):
        await transfer.send_archive(local, stream(folder_archive(entry("usr", b"x"))), ".")
    assert (inside / "usr/bin/tool").read_bytes() == b"x"
    assert sorted(os.listdir(inside)) == ["bin", "usr"]


async def test_replace_and_remove_clear_the_way_without_following_links(local, inside, tmp_path):
    (tmp_path / "kept").write_text("kept")
    for name in ("was_folder/f", "was_file", "gone/deep/f"):
        await local.write_file(name, b"old")
    for name in ("was_link", "link"):
        (inside / name).symlink_to(tmp_path)
    archive = folder_archive(entry("was_folder", b"1"), entry("was_file/f", b"2"), entry("was_link/f", b"3"))
    removed = ["gone", "absent/f", "link/kept", "link"]
    await transfer.send_archive(local, stream(archive), ".", replace=True, remove=removed)
    assert [(inside / name).read_text() for name in ("was_folder", "was_file/f", "was_link/f")] == list("123")
    await transfer.send_archive(local, None, ".", remove=["was_folder"])
    assert sorted(os.listdir(inside)) == ["was_file", "was_link"]
    assert os.listdir(tmp_path) == ["kept"]


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"plain text\n" * 100,
        gzip.compress(folder_archive(entry("f", os.urandom(2000)))),
        entry("f", bytes(5000))[:3000],
        entry("g"),
        entry("g") + b"damage" * 200,
    ],
    ids=["empty", "text", "gzip", "cut in a file", "cut between files", "damaged header"],
)
async def test_what_is_not_a_whole_archive_is_refused(local, inside, data):
    (inside / "f").write_text("old")
    with pytest.raises(transfer.BadContentError, match="archive"):
        await transfer.send_archive(local, stream(data), ".")
    assert (inside / "f").read_text() == "old"
    assert set(os.listdir(inside)) <= {"f", "g"}


async def test_modes_that_a_umask_would_trim_are_kept_on_the_way_in(local, inside):
    archive = folder_archive(entry("d", type=tarfile.DIRTYPE, mode=0o1777), entry("d/f", mode=0o666))
    await transfer.send_archive(local, stream(archive), ".")
    assert [(inside / name).stat().st_mode & 0o7777 for name in ("d", "d/f")] == [0o1777, 0o666]


async def test_chosen_members_travel_without_children_or_what_lies_behind_links(local, tmp_path):
    project = make_project(tmp_path / "project")
    chosen = ["run.sh", "src", "link", "link/er/crlf.txt", "absent", "run.sh/under", b"latin-\xe9"]
    expected = {b"run.sh", b"src", b"link", b"latin-\xe9"}
    assert await transfer.fetch_members(local, project, chosen, tmp_path / "got") == expected
    assert set(map(os.fsencode, snapshot(tmp_path / "got"))) == expected
    assert snapshot(tmp_path / "got").items() <= snapshot(project).items()
    assert await transfer.fetch_members(local, project, [], tmp_path / "got") == set()
    with pytest.raises(UsageError):
        await transfer.fetch_members(local, project, ["../project"], tmp_path / "got")


async def test_list_of_members_may_outgrow_one_message(local, inside, tmp_path):
    (inside / "last").touch()
    members = [f"{'n' * 200}{n}" for n in range(6000)] + ["last"]
    assert await transfer.fetch_members(local, ".", members, tmp_path) == {b"last"}
    assert local.performed > 1


async def test_listing_describes_files_and_links(local, inside):
    make_project(inside)
    os.mkfifo(inside / "pipe")
    files = await transfer.list_files(local, ".", skip_paths=["src/deep"], skip_names=["nothing"])
    expected = {name for name, kept in snapshot(inside).items() if not isinstance(kept, int)}
    assert set(map(os.fsdecode, files)) == expected - {"src/deep/er/crlf.txt", "src/nothing"}
    status = (inside / "run.sh").stat()
    assert files[b"run.sh"] == (status.st_mode, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@pytest.mark.parametrize("new_size", [10, 9_000_000])
def test_file_that_changes_size_while_packed_never_corrupts_the_archive(tmp_path, new_size):
    (tmp_path / "d").mkdir()
    (tmp_path / "d/log").write_bytes(b"x" * 5_000_000)
    chunks = pack(str(tmp_path / "d"))
    first = next(chunks)
    os.truncate(tmp_path / "d/log", new_size)
    (tmp_path / "a.tar").write_bytes(first + b"".join(chunks))
    with tarfile.open(tmp_path / "a.tar") as archive:
        archive.extractall(tmp_path / "out", filter="data")
    assert (tmp_path / "out/log").read_bytes() == b"x" * min(new_size, 5_000_000)


async def test_download_over_its_cap_leaves_no_part_of_a_file_and_no_thread(local, inside, tmp_path):
    with open(inside / "f", "wb") as file:
        file.truncate(1 << 30)
    (tmp_path / "f").write_text("old")
    with pytest.raises(transfer.TooLargeError):
        await local.download("f", tmp_path / "f", max_bytes=5_000_000)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"f": "old"}
    for thread in threading.enumerate():
        if thread.name == "farhand-worker":
            thread.join(5)
            assert not thread.is_alive()
