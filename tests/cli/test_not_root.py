"""A whole session for a user whose only privilege is the group of Docker's socket."""

import os
import shlex
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

import harness
from harness.testing import bash
from tests.cli.driving import Farhand, through

pytestmark = pytest.mark.slow

USER = 4242
"""It has no entry in /etc/passwd, as in many CI containers."""


def launcher(path):
    """Writes a script that runs `farhand` as USER, who sees Python and the source wherever they are."""
    needed = {Path(sys.base_prefix), Path(sys.prefix), Path(harness.__file__).parents[1]}
    closed = {parent for each in needed for parent in each.parents if not parent.stat().st_mode & 1}
    lines = ["set -e"]
    for number, folder in enumerate(sorted(needed), 3):
        lines.append(f"exec {number}<{shlex.quote(str(folder))}")
    lines += (f"mount -t tmpfs -o mode=755 none {shlex.quote(str(folder))}" for folder in sorted(closed)[:1])
    for number, folder in enumerate(sorted(needed), 3):
        lines.append(f"mount --mkdir -c --bind /proc/self/fd/{number} {shlex.quote(str(folder))}")
    socket = os.environ.get("DOCKER_HOST", "/var/run/docker.sock").removeprefix("unix://")
    identity = f"--reuid {USER} --regid {USER} --groups {os.stat(socket).st_gid}"
    lines.append(
        f'exec setpriv {identity} {shlex.quote(str(Path(sys.executable).with_name("farhand")))} "$@"'
    )
    path.write_text(f'#!/bin/sh\nexec unshare --mount sh -c {shlex.quote("; ".join(lines))} farhand "$@"\n')
    path.chmod(0o755)
    return path


@pytest.fixture
def home():
    with tempfile.TemporaryDirectory() as folder:  # Only root may enter pytest's own.
        (Path(folder) / "project").mkdir()
        (Path(folder) / "project/notes.txt").write_text("one\n")
        subprocess.run(["chown", "-R", f"{USER}:{USER}", folder], check=True)
        yield Path(folder)


@pytest.fixture
def farhand(home, tmp_path, box):  # `box` has had the image and the runtime built.
    with closing(Farhand(home / "project", launcher(tmp_path / "launch"))) as command:
        hidden = ("XDG_", "FARHAND_HOME", "USER", "LOGNAME")
        command.env = {name: value for name, value in command.env.items() if not name.startswith(hidden)}
        command.env["HOME"] = str(home)
        yield command


@pytest.mark.parametrize("route", ["direct", "tunnel"])
def test_a_session_is_run_applied_and_removed_and_leaves_nothing_of_root_s(farhand, model, home, route):
    server = model(bash("echo two >>notes.txt; mkdir new; id -u >new/id"), "Done.")
    farhand(
        "run", "Go on", "--session", "mine", "--route", route, "--check", "test -s new/id", *through(server)
    )
    farhand("apply")
    assert (home / "project/notes.txt").read_text() == "one\ntwo\n"
    assert (home / "project/new/id").read_text() == "0\n"
    assert {path.lstat().st_uid for path in home.rglob("*")} == {USER}
    farhand("rm", "mine")
    assert farhand.containers() == []


def test_a_mounted_project_stays_the_user_s(farhand, model, home):
    farhand("run", "Go on", "--mount", *through(model(bash("id -u >made"), "Done.")))
    made = home / "project/made"
    assert (made.read_text(), made.stat().st_uid) == (f"{USER}\n", USER)
