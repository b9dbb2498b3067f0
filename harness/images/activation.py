"""Finishes an image of conda packages: runs their scripts in a container, and keeps the variables set."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from harness.images import layers
from harness.images.catalog import Image, engine_architecture
from harness.images.errors import ImageError, as_image_errors
from harness.images.transfers import for_transfers
from harness.images.volumes import HOLDER

if TYPE_CHECKING:
    from docker import APIClient

# The shell's own, and conda's bookkeeping, which would make tools take /usr for a conda environment.
_NOT_KEPT = re.compile(r"HOME|HOSTNAME|(OLD)?PWD|SHLVL|TERM|container|_.*|.*CONDA_.*")


def activate(api: APIClient, image: Image, script: str, name: str) -> None:
    """Run `script` in `image`, with no network, and save the files and variables that it leaves as `name`.

    Raises:
        ImageError: The script failed, or the engine cannot run programs of the image's architecture.
    """
    from docker.types import LogConfig

    api = for_transfers(api)
    with as_image_errors("run the packages' install scripts"):
        settings = api.create_host_config(network_mode="none", log_config=LogConfig(type="json-file"))
        container = api.create_container(
            image.id, ["/bin/bash", "-c", script], host_config=settings, labels={layers.LABEL: HOLDER}
        )["Id"]
        try:
            api.start(container)
            if api.wait(container)["StatusCode"]:
                raise _failure(api, image, api.logs(container, tail=20).decode(errors="replace"))
            variables = json.loads(api.logs(container, stderr=False))
            # The label is blanked, or pruning would take this image's containers for leftovers.
            changes = [f"CMD {json.dumps(image.config['Cmd'])}", f'LABEL {layers.LABEL}=""']
            repository, _, version = name.partition(":")
            api.commit(container, repository, version, changes=[*changes, *_instructions(variables)])
        finally:
            api.remove_container(container, force=True)


def _instructions(variables: Mapping[str, str]) -> Iterator[str]:
    for name, value in variables.items():
        if name.isidentifier() and not _NOT_KEPT.fullmatch(name) and "\n" not in value:
            escaped = re.sub(r'["$\\]', r"\\\g<0>", value)
            yield f'ENV {name}="{escaped}"'


def _failure(api: APIClient, image: Image, output: str) -> ImageError:
    message = "The packages' install scripts failed."
    if image.architecture != engine_architecture(api):
        message += (
            f" They are for {image.architecture}: set up QEMU on this engine, or build on such a machine."
        )
    return ImageError(f"{message}\n{output[-2000:].strip()}")
