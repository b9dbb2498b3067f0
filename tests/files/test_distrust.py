"""The host's side, given what no honest agent would send."""

import contextlib
import errno
import io
import itertools
import os
import tarfile

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from harness.errors import HarnessError
from harness.sandbox import transfer
from harness.sandbox.transfer import BadContentError, TooLargeError
from sandbox_agent.wire import sandbox_pb2 as wire
from tests.files.boxes import LyingBox, entry, folder_archive, snapshot

NAMES = st.sampled_from(
    ["a", "b", "a/b", "a/secret", "..", "../outside", "../outside/secret", "out", "out/x", "."]
)
KINDS = st.sampled_from(
    [tarfile.REGTYPE, tarfile.DIRTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE]
)
ENTRIES = st.builds(
    entry,
    NAMES,
    type=KINDS,
    linkname=NAMES,
    mode=st.sampled_from([0, 0o6777]),
    mtime=st.sampled_from([0, 10**30]),
)


@settings(max_examples=200, suppress_health_check=list(HealthCheck))
@given(st.lists(ENTRIES, max_size=5), st.none() | st.integers(0, 3000))
async def test_no_archive_touches_anything_outside_the_destination(tmp_path_factory, entries, damage):
    root = tmp_path_factory.mktemp("case")
    for name in ("outside", "destination"):
        (root / name).mkdir()
    (root / "outside/secret").write_text("secret")
    (root / "destination/out").symlink_to("../outside")
    before = snapshot(root / "outside")
    archive = bytearray(folder_archive(*entries))
    if damage is not None:
        archive[damage % len(archive)] ^= 0x55
    with contextlib.suppress(HarnessError, OSError):
        await LyingBox([bytes(archive)]).download("/x", root / "destination")
    assert snapshot(root / "outside") == before
    assert (root / "outside/secret").stat().st_nlink == 1
    assert sorted(os.listdir(root)) == ["destination", "outside"]


async def test_link_and_then_a_file_under_it_is_refused(tmp_path):
    (tmp_path / "outside").mkdir()
    archive = folder_archive(entry("a", type=tarfile.SYMTYPE, linkname="../outside"), entry("a/f", b"x"))
    with pytest.raises(NotADirectoryError, match="link is in the way"):
        await LyingBox([archive]).download("/x", tmp_path / "got")
    assert not os.listdir(tmp_path / "outside")


async def test_single_file_takes_the_callers_name_and_replaces_a_link(tmp_path):
    (tmp_path / "precious").write_text("mine")
    (tmp_path / "f").symlink_to("precious")
    await LyingBox([entry("precious", b"theirs", mode=0o6777) + bytes(1024)]).download("/f", tmp_path)
    assert [(tmp_path / name).read_text() for name in ("precious", "f")] == ["mine", "theirs"]
    assert (tmp_path / "f").stat().st_mode & 0o7777 == 0o755


@pytest.mark.parametrize(
    "chunks",
    [
        [folder_archive(entry("/absolute"))],
        [folder_archive(entry("d/" * 300 + "f"))],
        [folder_archive(entry("f", pax_headers={"comment": "x" * 1_000_000}))],
        [folder_archive(entry("f", pax_headers={"size": "-512"}))],
        [entry(".", type=tarfile.DIRTYPE), *[entry("x", type=tarfile.XHDTYPE)] * 2000],
    ],
    ids=["absolute", "deep", "huge header", "negative size", "endless headers"],
)
async def test_malformed_archive_is_refused(tmp_path, chunks):
    with pytest.raises(BadContentError):
        await LyingBox(chunks).download("/x", tmp_path)


async def test_endless_stream_after_an_archive_meets_the_cap(tmp_path):
    box = LyingBox(itertools.chain([folder_archive()], itertools.repeat(bytes(1 << 20))))
    with pytest.raises(TooLargeError):
        await box.download("/x", tmp_path, max_bytes=50 << 20)


async def test_member_that_was_not_asked_for_is_refused(tmp_path):
    with pytest.raises(BadContentError, match="not asked for"):
        await transfer.fetch_members(LyingBox([entry(".git/config") + bytes(1024)]), "/x", ["a"], tmp_path)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    "listing", [b"644 1 1 1 ../a\0", b"644 1 1 1 /a\0", b"644 x 1 1 a\0", b"644 1 1 1 a", b"1" * 100_000]
)
async def test_malformed_listing_is_refused(listing):
    with pytest.raises(BadContentError):
        await transfer.list_files(LyingBox([listing]), "/x")


@pytest.mark.parametrize(
    ("size", "claims"),
    [
        ((4, 3), {"media_type": "image/jpeg"}),
        ((4, 3), {"media_type": "text/html", "data": b"<html>"}),
        ((4, 3), {"data": b"\xff\xd8\xff", "media_type": "image/jpeg"}),
        ((9000, 3), {"width": 4}),
        ((9000, 3), {}),
    ],
)
async def test_picture_is_what_it_claims_and_within_the_limits(size, claims):
    Image.new("L", size).save(file := io.BytesIO(), "PNG")
    fields = {"data": file.getvalue(), "media_type": "image/png", "width": size[0], "height": size[1]}
    with pytest.raises(BadContentError):
        await LyingBox(result=wire.Result(picture=wire.Picture(**fields | claims))).view_image("/x")


async def test_failure_has_a_known_errno_and_a_short_inert_message():
    failure = wire.Failure(kind=wire.FAILURE_KIND_OS_ERROR, errno=-7, message="\x1b[2J" * 9000)
    with pytest.raises(OSError, match="2J") as caught:
        await LyingBox(result=wire.Result(failure=failure)).read_file("/x")
    assert caught.value.errno == errno.EIO
    assert len(caught.value.strerror) == 2000
    assert caught.value.strerror.isprintable()


async def test_result_of_the_wrong_kind_is_not_an_empty_file():
    with pytest.raises(BadContentError):
        await LyingBox().read_file("/x")
