"""A patch that must travel as UTF-8 text still gives the exact bytes."""

import os
import shutil

import pytest

from harness.workspace.store.layout import Layout
from tests.workspace.projects import ODD_NAMES, commit, contents, git, write

BEFORE = {
    "near": b"caf\xe9\nold\n",
    "far": b"1\n2\n3\n4\n5\nold\n6\n7\n8\n9\ncaf\xe9\n",
    "heading": b"def caf\xe9():\n" + b" 1\n" * 9 + b" old\n",
    "gone": b"\xff",
    "emptied": b"\xff\r\n",
    "run": b"\xfe old\n",
    "becomes link": b"\xfe\n",
    "plain": "café\ndiff --git a/x b/x\nold\n".encode(),
    **dict.fromkeys(ODD_NAMES, b"\x93old\x94\n"),
}


@pytest.mark.parametrize("prefix", ["", "sub\udce9/"])
def test_only_files_that_are_not_utf8_get_a_binary_patch(project, create, tmp_path, prefix):
    commit(project, {prefix + name: content for name, content in BEFORE.items()})
    workspace = create(project / prefix)
    edited = shutil.copytree(project / prefix, tmp_path / "edited", ignore=shutil.ignore_patterns(".git"))
    write(edited, {name: content.replace(b"old", b"new") for name, content in BEFORE.items()})
    write(edited, {"emptied": b"", "added": b"\xe9", "half a pair": b"\xed\xa0\x80\n", "empty": b""})
    (edited / "run").chmod(0o755)
    (edited / "gone").unlink()
    (edited / "becomes link").unlink()
    (edited / "becomes link").symlink_to("caf\udce9")
    repository = Layout(workspace.folder).repository
    files = {os.fsencode(name): bytes(edited / name) for name in contents(edited)}
    checkpoint = repository.commit(workspace.baseline, files, [b"gone"])

    text = repository.patch(workspace.baseline, checkpoint, prefix, utf8=True).decode()
    assert text.count("\n-old\n+new\n") == 2
    git(project, "apply", stdin=text.encode())
    assert contents(project / prefix) == contents(edited)
