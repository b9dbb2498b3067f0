"""Rewrites a Dockerfile's here-documents for Docker 20.10, whose BuildKit predates them. No I/O.

A shell script becomes a string for `eval`. What must be a file, as for COPY, is taken from a helper image.
"""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass

from harness.errors import UsageError

_DIRECTIVE = re.compile(r"#[ \t]*(syntax|escape|check)[ \t]*=[ \t]*(\S+)", re.IGNORECASE)
_INSTRUCTION = re.compile(r"\s*(RUN|COPY|ADD)((?:\s+--\S+)*)\s+(?!\[\s*\")(.*)", re.IGNORECASE)
_WORD = re.compile(r"""(?:\d*<<-?\s*)?(?:[^\s'"\\]|\\.|'[^']*'|"(?:[^"\\]|\\.)*")+""")
_OPENER = re.compile(r"\d*<<(-?)\s*([^<]+)")


@dataclass(frozen=True, slots=True)
class _Document:
    opener: str
    """Such as `<<-"EOF"`."""
    name: str
    lines: list[str]
    """As written, without the closing one."""
    strips_tabs: bool
    quoted: bool

    @property
    def text(self) -> str:
        return "".join((line.lstrip("\t") if self.strips_tabs else line) + "\n" for line in self.lines)


def rewrite(dockerfile: str, helper_image: str) -> tuple[str, dict[str, tuple[str, int]]]:
    """Return the Dockerfile without here-documents, and the helper image's files, each with text and mode.

    Raises:
        UsageError: A COPY expands variables in its document, which only a newer BuildKit can do.
    """
    lines = re.split(r"\r?\n", dockerfile)
    directives = dict(_directives(lines))
    if "syntax" in directives:  # The engine fetches a parser for it.
        return dockerfile, {}
    escape = directives.get("escape", "\\")
    result: list[str] = []
    files: dict[str, tuple[str, int]] = {}

    def add_file(document: _Document, mode: int) -> str:
        folder = str(len(files))
        files[f"{folder}/{document.name}"] = document.text, mode
        return f"/{folder}"

    start = 0
    while start < len(lines):
        instruction, end = _join(lines, start, escape)
        match = _INSTRUCTION.fullmatch(instruction)
        documents = _documents(match[3], lines, end) if match else []
        if not match or not documents:
            result += lines[start:end]
        elif match[1].upper() != "RUN":
            *sources, target = _WORD.findall(match[3])
            for document in documents:
                _refuse_expansion(document, start + 1)
                sources = [source for source in sources if source != document.opener]
                result.append(f"COPY{match[2]} --from={helper_image} {add_file(document, 0o644)}/* {target}")
            if sources:
                result.append(f"{match[1]}{match[2]} {' '.join(sources)} {target}")
        elif match[3].strip() != documents[0].opener:
            script = [match[3], *(line for each in documents for line in [*each.lines, each.name])]
            result += _evaluate(match[2], script, escape)
        elif documents[0].text.startswith("#!"):
            mount = f"--mount=from={helper_image},source={add_file(documents[0], 0o755)},target=/dev/pipes"
            result.append(f"RUN{match[2]} {mount} /dev/pipes/{shlex.quote(documents[0].name)}")
        else:
            result += _evaluate(match[2], documents[0].text.split("\n")[:-1], escape)
        start = end + sum(len(document.lines) + 1 for document in documents)
        result += [""] * (start - len(result))  # Errors then name the line that the user sees.
    return "\n".join(result), files


def _directives(lines: list[str]) -> Iterator[tuple[str, str]]:
    for line in lines:
        if not (match := _DIRECTIVE.match(line)):
            return
        yield match[1].lower(), match[2]


def _join(lines: list[str], start: int, escape: str) -> tuple[str, int]:
    """The instruction that starts at a line, with its continuations, and the index of the next line."""
    instruction = ""
    for index in range(start, len(lines)):
        line = lines[index].rstrip()
        if not line or line.lstrip().startswith("#"):
            if index == start:
                return "", index + 1
        elif line.endswith(escape):
            instruction += line[:-1]
        else:
            return instruction + line, index + 1
    return instruction, len(lines)


def _documents(arguments: str, lines: list[str], start: int) -> list[_Document]:
    """The documents that `arguments` open. None if one is never closed, as with a shift in `$((1 << 2))`."""
    documents = []
    for match in filter(None, map(_OPENER.fullmatch, _WORD.findall(arguments))):
        name, tabs = re.sub(r"""['"\\]""", "", match[2]), "\t" if match[1] else ""
        end = next((index for index in range(start, len(lines)) if lines[index].lstrip(tabs) == name), None)
        if end is None or not re.fullmatch(r"(?!\.+$)[^/]+", name):  # The name becomes a file's.
            return []
        documents.append(_Document(match[0], name, lines[start:end], bool(tabs), quoted=name != match[2]))
        start = end + 1
    return documents


def _evaluate(flags: str, script: list[str], escape: str) -> list[str]:
    quoted = (f"{shlex.quote(line)} {escape}" for line in script)
    return [f"""RUN{flags} eval "$(printf '%s\\n' {escape}""", *quoted, ')"']


def _refuse_expansion(document: _Document, line: int) -> None:
    if not document.quoted and re.search(r"[$\\]", document.text):
        raise UsageError(
            f"Line {line} of the Dockerfile copies a here-document with `$` or `\\` in it, which Docker "
            f'20.10 cannot expand. Write <<"{document.name}" to copy it as it is, start the file with '
            "`# syntax=docker/dockerfile:1`, or use Docker 23 or newer."
        )
