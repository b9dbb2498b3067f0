"""Starts the agent in a pod, with the image's user, workdir and environment variables.

The init container (`describe.py`) recorded those. Variables that the pod's manifest must not show come from
the host, over a socket, and so does all that a service must know of its group.
"""

import json
import os
import re
import socket

from sandbox_agent.process.users import find_user
from sandbox_agent.server.serve import serve
from sandbox_agent.shared.pod import (
    DESCRIPTION,
    LOADER_VARIABLES,
    RECEIVED,
    VARIABLES_SOCKET,
    LateSettings,
    Membership,
)

# The kubelet sets these in every container, even without service links.
_CLUSTER_VARIABLES = re.compile("KUBERNETES_(SERVICE_(HOST|PORT.*)|PORT(_.*)?)")


def launch(wait_seconds: float, arguments: list[str]) -> int:
    """Run the agent, and return its exit code. With `wait_seconds`, first wait for a host's settings."""
    with open(DESCRIPTION) as file:
        image = json.load(file)
    sent, further = _receive_settings(wait_seconds) if wait_seconds else ({}, [])
    variables = {**image["variables"], **sent}
    unset = [*LOADER_VARIABLES, *filter(_CLUSTER_VARIABLES.fullmatch, os.environ)]
    # Of two values for one option, the agent takes the later.
    return serve(
        [
            *(f"{option}={_user(image['uid'], image['gid'])}" for option in ("--user", "--main-user")),
            f"--main-workdir={image['workdir'] or '/'}",
            *(_with_workdir(argument, image["workdir"]) for argument in arguments),
            *further,
            *(f"--unset={name}" for name in unset),
            *(f"--env={name}={value}" for name, value in variables.items()),
        ]
    )


def _with_workdir(argument: str, own: str | None) -> str:
    fallback = argument.removeprefix("--default-workdir=")
    return argument if fallback == argument else f"--workdir={own or fallback}"


def _user(uid: int, gid: int) -> str:
    """Naming the group would drop the user's other groups."""
    return str(uid) if find_user(str(uid)).gid == gid else f"{uid}:{gid}"


def _receive_settings(wait_seconds: float) -> tuple[dict[str, str], list[str]]:
    """Wait for one line of JSON, act on it, and return variables and arguments. A cut line is sent again."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.settimeout(wait_seconds)
        listener.bind(VARIABLES_SOCKET.replace("@", "\0"))
        listener.listen()
        while True:
            connection, _ = listener.accept()
            connection.settimeout(wait_seconds)
            with connection, connection.makefile("rb") as stream:
                if (line := stream.readline()).endswith(b"\n"):
                    settings: LateSettings = json.loads(line)
                    try:
                        arguments = _join(settings["group"]) if "group" in settings else []
                    except OSError as error:
                        connection.sendall(str(error).encode())
                        raise
                    connection.sendall(RECEIVED)
                    return settings["variables"], arguments


def _join(group: Membership) -> list[str]:
    """Learn the other services' names, connect to the anchor, and return arguments for the agent."""
    from sandbox_agent.pod.anchor import join

    with open("/etc/hosts", "a") as hosts:
        hosts.write(group["hosts"])
    descriptor = join(group["anchor"], group["id"]).detach()
    return [*group["arguments"], f"--group-fd={descriptor}", f"--companions={group['is_main']:d}"]
