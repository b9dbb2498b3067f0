"""The paths, names and exit codes on which the Kubernetes engine and the code in its pods agree."""

DESCRIPTION = "/.farhand/image.json"
"""Where the init container records the image's user, workdir and loader variables."""
VARIABLES_SOCKET = "@farhand-variables"
"""Where a pod waits for the environment variables that its manifest must not show."""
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
