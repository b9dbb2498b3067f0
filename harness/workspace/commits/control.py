"""Parses and renders a repository's control files: its HEAD, refs, stashes and unfinished operation.

All of them may come from a sandbox, so git never sees them. Nothing here does I/O.
"""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

STASH_LOG = "logs/refs/stash"
SYMBOLIC = "ref: "
WORKTREE_HEADS = "refs/farhand/worktrees/"
"""Where the detached head of a linked worktree is kept, since the worktree itself is not."""
LEFT_HEADS = "refs/farhand/left/"
"""Where a detached head is kept that was committed on and then left, since the reflog is not."""

_HEAD_LOG = "logs/HEAD"
_OPERATION = (
    r"(MERGE_(HEAD|MSG|MODE|AUTOSTASH)|(CHERRY_PICK|REVERT|REBASE)_HEAD|SQUASH_MSG|BISECT_[A-Z_]{1,30}"
    r"|(rebase-merge|rebase-apply|sequencer)/\w[\w.-]{0,63})"
)
_INDEX = r"index|sharedindex\.[0-9a-f]{40,64}"
_OTHER = rf"HEAD|packed-refs|shallow|refs/.+|{STASH_LOG}|{_HEAD_LOG}|worktrees/[^/]+/(HEAD|gitdir)"
_BAD_IN_REF = r"[\x00-\x20\x7f~^:?*\[\\]|\.\.|@\{|//|/\.|\.lock(/|$)|[/.]$|^refs/(heads|tags)/-"
_MAX_REF_CHARACTERS = 1024


def is_id(text: str) -> bool:
    """Whether this is a full SHA-1 or SHA-256 object id."""
    return re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", text) is not None


def is_ref_name(name: str) -> bool:
    """Whether git allows this full name, and could not take the short one for an option."""
    return name.startswith("refs/") and len(name) <= _MAX_REF_CHARACTERS and not re.search(_BAD_IN_REF, name)


def is_operation_file(name: str) -> bool:
    """Whether a file in `.git` belongs to a merge, rebase, cherry-pick or the like that is under way."""
    return re.fullmatch(_OPERATION, name, re.ASCII) is not None and not name.endswith(".lock")


def is_index_file(name: str) -> bool:
    """Whether a file in `.git` is the index, or a part of a split one."""
    return re.fullmatch(_INDEX, name) is not None


def is_control_file(name: str) -> bool:
    """Whether a file in `.git` is one that this module reads, or the index."""
    is_other = re.fullmatch(_OTHER, name, re.DOTALL) is not None and not name.endswith(".lock")
    return is_other or is_operation_file(name) or is_index_file(name)


def ids_in(files: Mapping[str, bytes]) -> set[str]:
    """The objects that an operation's files may need."""
    texts = (text for name, text in files.items() if not re.search(r"patch$|msg$|MSG$|message|/\d+$", name))
    return {
        found.decode() for text in texts for found in re.findall(rb"\b[0-9a-f]{40}(?:[0-9a-f]{24})?\b", text)
    }


@dataclass
class Control:
    """What a repository's control files say."""

    head: str = ""
    """An id, or SYMBOLIC and a ref's name. Empty if it cannot be read."""
    refs: dict[str, str] = field(default_factory=dict)
    """By full name, in the same form as the head."""
    stashes: list[str] = field(default_factory=list)
    """Lines of the stash's log, oldest first."""
    files: dict[str, bytes] = field(default_factory=dict)
    """Those of an unfinished operation, and `shallow`."""
    unusable: list[str] = field(default_factory=list)
    """The refs whose name or value is malformed."""

    @property
    def head_commit(self) -> str | None:
        """The commit that is checked out. None on an unborn branch."""
        return resolve(self.head, self.refs)


def resolve(value: str, refs: Mapping[str, str]) -> str | None:
    """The id that a head or a ref's value leads to."""
    for _ in range(5):
        value = refs.get(value.removeprefix(SYMBOLIC), "") if value.startswith(SYMBOLIC) else value
    return value if is_id(value) else None


def remote_tips(refs: Mapping[str, str | None]) -> list[str]:
    """What the remote branches among these refs point at."""
    return [value for name, value in refs.items() if value and name.startswith("refs/remotes/")]


def worktrees_in(workdir: str, files: Mapping[str, bytes]) -> set[str]:
    """The folders of the linked worktrees that lie in the workdir, each ending in a slash."""
    paths = (os.fsdecode(text) for name, text in files.items() if re.fullmatch("worktrees/.+/gitdir", name))
    found = (re.fullmatch(rf"{re.escape(workdir)}/(.{{1,1024}}/)\.git\n?", path) for path in paths)
    return {match[1] for match in found if match}


def stash_id(line: str) -> str:
    """The commit that a line of the stash's log names."""
    return line.split(" ", 2)[1]


def parse(files: Mapping[str, bytes]) -> Control:
    """Reads control files, given by their paths from `.git`."""
    texts = {name: os.fsdecode(content) for name, content in files.items() if not is_index_file(name)}
    packed = (line.partition(" ") for line in texts.get("packed-refs", "").split("\n"))
    found = {name: value for value, _, name in packed if name and value[:1] not in "#^"}
    for name, text in texts.items():
        if name.startswith("refs/"):
            found[name] = text.strip()
        elif name.startswith("worktrees/") and is_id(text.strip()):
            found[WORKTREE_HEADS + name.split("/")[1]] = text.strip()
    found |= {LEFT_HEADS + name[:12]: name for name in _left_heads(texts.get(_HEAD_LOG, ""))}
    head = texts.get("HEAD", "").strip()
    control = Control(head if _is_value(head) else "")
    for name, value in found.items():
        if is_ref_name(name) and _is_value(value):
            control.refs[name] = value
        else:
            control.unusable.append(name[:_MAX_REF_CHARACTERS])
    if newest := resolve(control.refs.pop("refs/stash", ""), {}):
        control.stashes = _stashes(texts.get(STASH_LOG, ""), newest)
    control.files = {name: files[name] for name in texts if is_operation_file(name) or name == "shallow"}
    return control


def _is_value(value: str) -> bool:
    return is_id(value) or (value.startswith(SYMBOLIC) and is_ref_name(value.removeprefix(SYMBOLIC)))


def _left_heads(log: str) -> list[str]:
    """The commits that were made on a detached head, and that a checkout then moved away from."""
    made, left = set(), []
    for old, new, action in re.findall(r"(?m)^(\w{40,64}) (\w{40,64}) [^\t\n]*\t(.*)", log):
        if not action.startswith(("checkout:", "reset:", "clone:")):
            made.add(new)
        elif old in made and old != new and action.startswith(f"checkout: moving from {old} "):
            left.append(old)
    return left


def _stashes(log: str, newest: str) -> list[str]:
    lines = [line[:1000] for line in log.split("\n") if line.count(" ") > 1 and is_id(stash_id(line))]
    if not lines or stash_id(lines[-1]) != newest:
        lines.append(f"{'0' * len(newest)} {newest} Farhand <> 1 +0000\tStash")
    return lines


def render(control: Control) -> dict[str, bytes]:
    """The files that `parse` reads as this."""
    refs = control.refs | ({"refs/stash": stash_id(control.stashes[-1])} if control.stashes else {})
    texts = {name: value + "\n" for name, value in refs.items() if value.startswith(SYMBOLIC)}
    texts["packed-refs"] = "".join(f"{value} {name}\n" for name, value in refs.items() if is_id(value))
    texts["HEAD"] = control.head + "\n"
    if control.stashes:
        texts[STASH_LOG] = "".join(line + "\n" for line in control.stashes)
        texts["refs/stash"] = refs["refs/stash"] + "\n"
    return {name: os.fsencode(text) for name, text in texts.items()} | control.files
