"""Unpacking on several threads, as on fuse-overlayfs, ends as unpacking in order would."""

import tarfile
import threading

import pytest

from sandbox_agent.shared.files import fuse
from sandbox_agent.shared.files.entries import read_entries
from sandbox_agent.shared.files.unpacking import Manner, unpack
from tests.files.boxes import entry, folder_archive, snapshot


def crowd(folder, data, count=20):
    return b"".join(entry(f"{folder}/{number}", data + b"%d" % number) for number in range(count))


def unpack_in_pieces(archive, folder, manner=Manner.REPLACE):
    pieces = (archive[start : start + 700] for start in range(0, len(archive), 700))
    unpack(read_entries(pieces), str(folder), manner)


@pytest.fixture(params=[False, True], ids=["threads", "no thread can start"])
def share_work(request, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    def begin():
        monkeypatch.setattr(fuse, "is_served", lambda _: True)
        if request.param:
            monkeypatch.setattr(threading.Thread, "start", refuse)

    return begin


def test_later_entries_win_and_find_the_earlier(share_work, tmp_path):
    archive = folder_archive(
        crowd("a", b"first", 200),
        crowd("a", b"second"),
        entry("a/19", b"third"),
        entry("a/hard", type=tarfile.LNKTYPE, linkname="a/19"),
        crowd("b", b"small"),
        entry("b/19", bytes(70_000)),
        crowd("c", b"file"),
        crowd("c/19", b"in what was a file"),
    )
    unpack_in_pieces(archive, tmp_path / "in order")
    share_work()
    unpack_in_pieces(archive, tmp_path / "shared")
    assert snapshot(tmp_path / "shared") == snapshot(tmp_path / "in order")
    assert (tmp_path / "shared/a/hard").read_bytes() == b"third"


def test_error_on_any_thread_names_its_file(share_work, tmp_path):
    (tmp_path / "a/11").mkdir(parents=True)
    share_work()
    with pytest.raises(IsADirectoryError, match="a/11"):
        unpack_in_pieces(folder_archive(crowd("a", b"")), tmp_path, Manner.COPY)
    assert not list(tmp_path.glob("a/.*"))
