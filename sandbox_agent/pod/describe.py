"""The init container: records the image's user, workdir and loader variables, and fills the work volume."""

import argparse
import json
import os
import sys

from sandbox_agent.shared.pod import (
    DESCRIPTION,
    EXIT_OTHER_WORKDIR,
    LOADER_VARIABLES,
    WORK_FOLDER,
    WORK_VOLUME,
)


def describe(arguments: list[str]) -> int:
    """Write the description that `launch` reads, and return an exit code."""
    parser = argparse.ArgumentParser("describe")
    parser.add_argument("--volume", help="where the sandbox will have a volume, which hides what is there")
    parser.add_argument("--or-own-workdir", action="store_true", help="the image's workdir, if any, is used")
    parser.add_argument("--env", action="append", default=[], help="a variable that a shell has taken away")
    options = parser.parse_args(arguments)

    workdir = os.getcwd()
    if options.volume:
        is_elsewhere = options.or_own_workdir and workdir not in ("/", options.volume)
        if is_elsewhere and not os.access(workdir, os.W_OK):
            print(workdir, file=sys.stderr)
            return EXIT_OTHER_WORKDIR
        _fill(options.volume)
    variables = {**os.environ, **dict(entry.partition("=")[::2] for entry in options.env)}
    found = {
        "uid": os.getuid(),
        "gid": os.getgid(),
        "workdir": None if workdir == "/" else workdir,
        "variables": {name: variables[name] for name in LOADER_VARIABLES if variables.get(name)},
    }
    with open(DESCRIPTION, "w") as file:
        json.dump(found, file)
    return 0


def _fill(source: str) -> None:
    target = f"{WORK_VOLUME}/{WORK_FOLDER}"
    os.mkdir(target)
    if os.path.isdir(source) and os.listdir(source):
        import shutil

        shutil.copytree(source, target, symlinks=True, dirs_exist_ok=True)
