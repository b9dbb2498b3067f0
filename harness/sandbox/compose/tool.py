"""Runs `docker-compose config`, which merges Compose files and resolves their variables and short forms."""

import json
import logging
import os
import re
import subprocess
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import yaml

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
    variables = {**(os.environ if project.is_trusted else {}), **(compose.variables or {})}
    run = partial(_run, compose, project, progress)
    output, unset = run("json", variables)
    document: dict[str, Any] = _unescaped(json.loads(output))
    texts = [*(Path(file).read_text(errors="replace") for file in compose.files), str(compose.documents)]
    words = {*unset, *re.findall(r"x-default|\w+", " ".join(texts))}
    withheld = {name: os.environ[name] for name in sorted(words & os.environ.keys() - variables.keys())}
    if compose.exact and withheld and run("json", withheld | variables)[0] != output:
        raise ComposeError(
            f"The Compose file uses variables of the host's, among these: {', '.join(withheld)}. "
            f"Unset them, or if you trust the file, allow that with {trust_option()}."
        )
    if words & {"x-default", "extends", "include"}:
        # The tool's JSON has no "x-" keys. Its YAML has, but PyYAML reads some other values differently.
        for name, service in (
            yaml.load(run("yaml", variables)[0], yaml.BaseLoader)["services"] or {}
        ).items():
            document["services"][name]["x-default"] = service.get("x-default") == "true"
    if unset and warn:
        logger.warning("%s", _about_unset(unset, project))
    return document


def _run(
    compose: Compose, project: Project, progress: OnProgress, form: str, variables: Mapping[str, str]
) -> tuple[bytes, list[str]]:
    """Return the tool's output, and the names of the variables that were used and are not set."""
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
            [find_or_fetch(COMPOSE, progress), *arguments, "config", f"--format={form}", "--", *compose.only],
            input="\n---\n".join(documents).encode(),
            env={"PWD": project.working_directory, **variables},
            cwd=project.directory,
            capture_output=True,
            timeout=_TIMEOUT,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ComposeError(f"Compose's tool could not read the file: {error}") from None
    lines = done.stderr.decode(errors="replace").splitlines()
    unset = sorted({name for line in lines for name in _UNSET_VARIABLE.findall(line)})
    if done.returncode:
        said = "\n".join(line for line in lines if "level=warning" not in line).rstrip(".")
        said = _QUOTED_VALUE.sub(r"\1", said)
        raise ComposeError(
            f"The Compose file is invalid: {said[-2000:]}. {_about_unset(unset, project)}".strip()
        )
    return done.stdout, unset


def _about_unset(names: list[str], project: Project) -> str:
    if not names:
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
