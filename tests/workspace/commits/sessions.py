"""What the tests of commits do with a session."""

import secrets
import shutil

from harness.workspace import Workspace
from tests.workspace.projects import Session, commit, git

EVERYTHING = """
git for-each-ref | grep -v refs/farhand/left/ # These stand in for the reflog.
git stash list; cat .git/HEAD; git ls-files --stage -v; git status | tail -n+2
git log --exclude='refs/farhand/left/*' --all --format=%H%d%s --raw; git fsck --no-dangling >&2
"""


def named(session, checkpoint=None):
    """The subjects of the agent's commits, by the name of each ref."""
    refs = session.workspace.commits(checkpoint)
    return {
        f"{ref.repository}:{ref.name}".lstrip(":"): [each.subject for each in ref.commits] for ref in refs
    }


def left_behind(session):
    return {each.path for each in session.workspace.left_behind() if each.reason == "repository"}


def reattached(session):
    """The same session, as another process finds it."""
    return Session(session.box, Workspace(session.workspace.folder))


async def forked(session, checkpoint=None):
    """A fork in a folder of its own, which shares nothing with the sandbox's workdir."""
    name = secrets.token_hex(6)
    fork = session.workspace.fork(session.workspace.folder.parent / name, checkpoint, workdir=f"/work/{name}")
    await fork.restore(session.box)
    return Session(session.box, fork)


async def start_in_image(box, create, project, script="true"):
    """A session with no copy, whose workdir has a repository like the project's."""
    workspace = create(project, mode="no-copy")
    shutil.copytree(project, project.parent / "image", symlinks=True)
    await box.upload(project.parent / "image", workspace.spec.workdir)
    session = Session(box, workspace)
    await session.run(script)
    await workspace.copy_in(box)
    return session


async def in_new_image(session, project):
    """Loses the sandbox of a session with no copy, and fills a new one."""
    await session.run("cd ..; rm -rf $OLDPWD")
    await session.box.upload(project.parent / "image", session.workspace.spec.workdir)
    session = reattached(session)
    await session.workspace.restore(session.box)
    return session


def stored_bytes(session):
    return sum(path.stat().st_size for path in session.workspace.folder.rglob("*") if path.is_file())


def partial_clone(tmp_path, project, without):
    origin = tmp_path / "origin"
    for number in "123":
        commit(
            origin, {"d/a": "".join(f"{line}\n" for line in range(int(number))), f"f{number}": number}, number
        )
    for setting in ("uploadpack.allowFilter", "uploadpack.allowAnySHA1InWant"):
        git(origin, "config", setting, "true")
    git(tmp_path, "clone", f"--filter={without}", f"file://{origin}", project)
    return project
