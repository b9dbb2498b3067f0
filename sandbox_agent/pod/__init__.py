"""What runs in a Kubernetes pod before the agent does, and in the pods that test a cluster's network.

A cluster does not tell its clients an image's USER, WORKDIR or ENV. So an init container runs `describe` in
the image as it is, and the sandbox's container, which runs `launch`, reads what that found.
"""

DESCRIPTION = "/.farhand/image.json"
VARIABLES_SOCKET = "@farhand-variables"
LOADER_VARIABLES = ("LD_PRELOAD", "LD_AUDIT", "LD_LIBRARY_PATH")
"""They can stop the runtime, so the sandbox's container has them empty, and commands get them back."""

WORK_VOLUME = "/.farhand-work"
WORK_FOLDER = "files"
"""The workdir is a folder in its volume, since the volume itself is root's and git distrusts that."""

EXIT_FAILED = 70
EXIT_OTHER_WORKDIR = 71
"""The image's own workdir needs the volume. The container's last line is its path."""
