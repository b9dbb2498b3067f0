"""Puts the user's name on the agent's commits and tags."""

import os
import re
from typing import NamedTuple, Self

from harness.errors import UsageError
from harness.workspace.checkout import Checkout
from harness.workspace.git import Git

TRAILER = b"Co-authored-by: Farhand <agent@farhand.invalid>"

_VARIABLES = ("GIT_AUTHOR_NAME", "GIT_AUTHOR_EMAIL", "GIT_COMMITTER_NAME", "GIT_COMMITTER_EMAIL")
_CONTROL = re.compile(rb"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]|\r(?!\n)")
_SIGNATURE = re.compile(rb"(?ms)^-----BEGIN (PGP|SSH) SIGNATURE-----.*")


class Identity(NamedTuple):
    """Each is "Name <address>"."""

    author: bytes
    committer: bytes

    @classmethod
    def of(cls, checkout: Checkout) -> Self:
        """Who the user's own commits would be by. Raises UsageError if git could only guess."""
        given = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
        git = Git(checkout.git.options, {**checkout.git.env, **given})
        if "EMAIL" not in os.environ:
            git = git.configured("user.useConfigOnly=true")
        answers = [git.attempt("var", f"GIT_{role}_IDENT") for role in ("AUTHOR", "COMMITTER")]
        if any(status for status, _, _ in answers):
            raise UsageError(
                f"Git does not know who you are in {checkout.folder}, and the commits need your name. "
                "Set it with `git config user.name NAME` and `git config user.email ADDRESS`."
            )
        return cls(*(person_of(output) for _, output, _ in answers))


def person_of(signature: bytes) -> bytes:
    """The name and address in an author's or committer's line."""
    return signature.rpartition(b"> ")[0] + b">"


def dated_like(person: bytes, signature: bytes) -> bytes:
    return person + b" " + (signature.rpartition(b"> ")[2] or b"0 +0000")


def with_trailer(message: bytes) -> bytes:
    """A message that names Farhand, and has no signature and nothing that a terminal would obey."""
    text = _CONTROL.sub(b"?", _SIGNATURE.sub(b"", message)).strip() or b"Work of the agent"
    _, blank_line, last = text.rpartition(b"\n\n")
    if blank_line and all(re.match(rb"[\w-]+: ", line) for line in last.split(b"\n")):
        return text + b"\n" if TRAILER in last.split(b"\n") else text + b"\n" + TRAILER + b"\n"
    return text + b"\n\n" + TRAILER + b"\n"
