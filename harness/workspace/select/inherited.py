"""The ignore rules that reach a folder from outside it, rewritten as if the folder were the top."""

import codecs
import os
import re
from collections.abc import Iterator
from pathlib import Path

from harness.workspace.checkout import Checkout
from harness.workspace.git import Git
from harness.workspace.select import rules


def inherited_rules(folder: str, checkout: Checkout | None, *, catch_alls: bool = True) -> bytes:
    """The personal ignore file, `info/exclude` and each `.gitignore` above `folder`, as one ignore file.

    A rule that ignores the folder itself has no effect on what is in it. Without `catch_alls`, neither
    has one such as `*` that ignores all of that.
    """
    steps = os.fsencode(checkout.prefix).split(b"/")[:-1] if checkout else []
    above = Path(folder).parents[: len(steps)][::-1]
    # In git's order of precedence, since the last rule that matches decides.
    sources = [(_personal_file(above[0] if above else Path(folder)), steps)]
    if checkout:
        sources.append((checkout.common_dir / "info/exclude", steps))
    sources += [(parent / ".gitignore", steps[depth:]) for depth, parent in enumerate(above)]
    found = (each for path, way in sources for rule in _read(path) for each in _seen_from(way, rule))
    return b"".join(rule + b"\n" for rule in found if catch_alls or rule.strip(b"*/"))


def _personal_file(top: Path) -> Path:
    default = os.path.join(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "git/ignore")
    named = Git.of_user(str(top))("config", "-z", "--path", "--default", default, "core.excludesFile")
    return top / os.fsdecode(named[:-1])


def _read(path: Path) -> list[bytes]:
    """The rules of an ignore file, without what git skips. One that cannot be read has none."""
    try:
        content = path.read_bytes() if path.is_file() else b""
    except OSError:
        return []
    lines = (line.removesuffix(b"\r") for line in content.removeprefix(codecs.BOM_UTF8).split(b"\n"))
    trimmed = (re.sub(rb"(\\.)| +\Z", rb"\1", line.partition(b"\0")[0]) for line in lines)
    return [line for line in trimmed if line and not line.startswith(b"#")]


def _seen_from(way: list[bytes], rule: bytes) -> Iterator[bytes]:
    """The rules that say in a subfolder what `rule` says of it. `way` leads there from the rule's folder."""
    negation = b"!" if rule.startswith(b"!") else b""
    pattern = rule.removeprefix(negation).removesuffix(b"/")
    if b"/" not in pattern:
        yield rule
        return
    for rest in sorted(rules.remainders(tuple(pattern.removeprefix(b"/").split(b"/")), way)):
        if rest:
            yield b"%s/%s%s" % (negation, b"/".join(rest), b"/" if rule.endswith(b"/") else b"")
