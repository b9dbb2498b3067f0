"""Makes the history of a partial clone usable where its missing objects cannot be fetched.

Git reads a short notice in place of each old file or folder that is missing. So `log` is whole, and `blame`
stops at the oldest version that the user has, instead of failing.
"""

from collections.abc import Collection
from pathlib import Path

from harness.workspace.commits.object_store import temporary_store
from harness.workspace.git import Checkout, lines
from harness.workspace.store.objects import FILE, TreeEntry, object_id

NOTICE = b"This version is missing: the repository is a partial clone, and the sandbox cannot fetch it.\n"
NOTICE_FILE = b"MISSING-FROM-PARTIAL-CLONE"
MAX_NOTICES = 20_000
_RECENT_COMMITS = 1_000


def notice_id() -> bytes:
    """That of a file that holds the notice, in the checkpoints."""
    return object_id("blob", NOTICE, 40).encode()


def is_partial(checkout: Checkout) -> bool:
    """Whether the user's repository is a partial clone."""
    return any((checkout.objects / "pack").glob("*.promisor"))


def list_objects(checkout: Checkout, revisions: bytes, *options: str) -> tuple[list[bytes], list[bytes]]:
    """The objects that these revisions lead to: lines for `pack-objects`, and the ids of the missing."""
    listing = checkout.git("rev-list", "--objects", "--missing=print", *options, "--stdin", stdin=revisions)
    found = listing.split(b"\n")[:-1]
    return [line for line in found if line[:1] != b"?"], [line[1:] for line in found if line[:1] == b"?"]


def add_notices(
    checkout: Checkout, head: bytes, revisions: bytes, missing: Collection[bytes], git_dir: Path
) -> None:
    """Gives an export a replace ref for each missing object, or for those of the latest commits."""
    if len(missing) > MAX_NOTICES:
        missing = list_objects(checkout, head + b"\n", f"-n{_RECENT_COMMITS}")[1][:MAX_NOTICES]
    with temporary_store(git_dir, len(head)) as store:
        blob = store.write("blob", NOTICE)
        tree = store.edit(None, {NOTICE_FILE: TreeEntry(FILE, blob.encode())})
        store.git("pack-objects", "--quiet", str(git_dir / "objects/pack/notices"), stdin=lines([blob, tree]))
    trees = set(list_objects(checkout, revisions, "--filter=blob:none")[1])
    with open(git_dir / "packed-refs", "ab") as refs:
        refs.writelines(
            b"%s refs/replace/%s\n" % ((tree if each in trees else blob).encode(), each) for each in missing
        )
