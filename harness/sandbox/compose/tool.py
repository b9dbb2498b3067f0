"""Runs `docker-compose config`, which merges Compose files and resolves their variables and short forms."""

import json
import logging
import os
import re
import subprocess
from typing import Any

from harness.images.host_programs import COMPOSE, find_or_fetch
from harness.images.progress import OnProgress
from harness.sandbox.compose.project import Project, trust_option
from harness.sandbox.compose.references import check_references
from harness.sandbox.compose.source import Compose, ComposeError

logger = logging.getLogger(__name__)

_TIMEOUT = 60
_UNSET_VARIABLE = re.compile(r'The \\?"(\w+)\\?" variable is not set')
_QUOTED_VALUE = re.compile(r"(?s)(unterminated quoted value|unexpected character|Invalid template).*")
"""The tool's errors about an env file, which go on to quote it."""


def resolve(compose: Compose, project: Project, progress: OnProgress, *, warn: bool = True) -> dict[str, Any]:
    """Return the files as one document in Compose's long syntax, with absolute paths. It blocks.

    Raises:
        ComposeError: The files are invalid, or would make the tool read outside the project.
        ImageError: The tool had to be fetched, and could not be.
    """
    if not project.is_trusted:
        check_references(compose, project)
    dot_env = project.directory / ".env"
    arguments = [
        "--project-name=farhand",
        f"--project-directory={project.directory}",
        f"--env-file={dot_env if project.root and dot_env.is_file() else os.devnull}",
        *(f"--file={file}" for file in (*compose.files, *(["-"] if compose.documents else []))),
        *(f"--profile={name}" for name in compose.profiles),
    ]
    documents = (json.dumps(document, ensure_ascii=False) for document in compose.documents or ())
    try:
        done = subprocess.run(
            [find_or_fetch(COMPOSE, progress), *arguments, "config", "--format=json", "--", *compose.only],
            input="\n---\n".join(documents).encode(),
            env={
                "PWD": project.working_directory,
                **(os.environ if project.is_trusted else {}),
                **(compose.variables or {}),
            },
            cwd=project.directory,
            capture_output=True,
            timeout=_TIMEOUT,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ComposeError(f"Compose's tool could not read the file: {error}") from None
    lines = done.stderr.decode(errors="replace").splitlines()
    unset = _about_unset(lines, project)
    if done.returncode:
        said = "\n".join(line for line in lines if "level=warning" not in line).rstrip(".")
        said = _QUOTED_VALUE.sub(r"\1", said)
        raise ComposeError(f"The Compose file is invalid: {said[-2000:]}. {unset}".strip())
    if unset and warn:
        logger.warning("%s", unset)
    document: dict[str, Any] = _unescaped(json.loads(done.stdout))
    return document


def _about_unset(lines: list[str], project: Project) -> str:
    if not (names := sorted({name for line in lines for name in _UNSET_VARIABLE.findall(line)})):
        return ""
    remedy = "" if project.is_trusted else f" It sees the host's variables only with {trust_option()}."
    return f"The Compose file uses variables that are not set: {', '.join(names)}.{remedy}"


def _unescaped(value: Any) -> Any:
    """The tool's output is again a Compose file, and so has "$$" for each "$"."""
    match value:
        case str():
            return value.replace("$$", "$")
        case list():
            return [_unescaped(item) for item in value]
        case dict():
            return {_unescaped(key): _unescaped(item) for key, item in value.items()}
    return value
