"""The paths, names and exit codes on which the Kubernetes engine and the code in its pods agree."""

from typing import NotRequired, TypedDict

DESCRIPTION = "/.farhand/image.json"
"""Where the init container records the image's user, workdir and loader variables."""
VARIABLES_SOCKET = "@farhand-variables"
"""Where a pod waits for its `LateSettings`. It answers with `RECEIVED`, or with why it cannot start."""
RECEIVED = b"received"
LOADER_VARIABLES = ("LD_PRELOAD", "LD_AUDIT", "LD_LIBRARY_PATH")
"""They can break the agent, so the sandbox's container has them empty, and commands get them back."""

WORK_VOLUME = "/.farhand-work"
WORK_FOLDER = "files"
"""The workdir is a folder in its volume, since the volume itself is root's and git distrusts that."""

EXIT_FAILED = 70
EXIT_OTHER_WORKDIR = 71
"""The image's own workdir needs the volume. The container's last line is its path."""

PROBE_LIFE_SECONDS = 600
"""How long the pods that test a cluster's network policies live, if nobody deletes them."""

ANCHOR_PORT = 7412
JOIN_SECONDS = 40
"""How long a service's pod tries to reach the anchor of its group."""


class Membership(TypedDict):
    """What a service's pod learns of its group, once all the pods have addresses."""

    id: str
    is_main: bool
    anchor: str
    """The anchor's address."""
    hosts: str
    """Lines to add to /etc/hosts."""
    arguments: list[str]
    """Further arguments for the agent."""


class LateSettings(TypedDict):
    """What a host sends to a running pod, since the manifest must not show it or cannot know it."""

    variables: dict[str, str]
    group: NotRequired[Membership]
