"""Runs other programs."""

import os
import shlex
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from harness.bench.probes import Shell

FARHAND = Path(sys.executable).with_name("farhand")


class ProgramError(Exception):
    pass


def output(
    *words: str | os.PathLike[str], cwd: Path | None = None, env: Mapping[str, str] | None = None
) -> bytes:
    """It blocks, which is the quickest way to run a program: a peer pays for no event loop."""
    variables = {**os.environ, **env} if env else None
    done = subprocess.run(words, cwd=cwd, env=variables, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode:
        said = (done.stderr or done.stdout).decode(errors="replace")[-3000:]
        raise ProgramError(f"{shlex.join(map(str, words))} exited with {done.returncode}:\n{said}")
    return done.stdout


def bash_behind(*words: str | os.PathLike[str]) -> Shell:
    """Runs each script as `WORDS bash -c SCRIPT`."""

    async def shell(script: str) -> bytes:
        return output(*words, "bash", "-c", script)

    return shell
