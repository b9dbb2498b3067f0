"""Builds what `images/` describes: the agent's runtime, and images to work in.

Every function blocks, takes a `docker.APIClient`, and may be called by many threads and processes at once.
"""

from typing import TYPE_CHECKING

from harness.lazy import exporter

if TYPE_CHECKING:
    from harness.images.build import build_workspace, resolve, runtime_image, runtime_name
    from harness.images.catalog import BuiltImage, Image, list_images
    from harness.images.definition import PYTHON, ROOT
    from harness.images.dockerfile import bake, build_dockerfile
    from harness.images.errors import ImageError
    from harness.images.leftovers import Leftover, find_leftovers, prune, remove_leftovers
    from harness.images.progress import OnProgress, Progress
    from harness.images.registry import pull, push, tag
    from harness.images.volumes import runtime_volumes

__all__ = [
    "PYTHON",
    "ROOT",
    "BuiltImage",
    "Image",
    "ImageError",
    "Leftover",
    "OnProgress",
    "Progress",
    "bake",
    "build_dockerfile",
    "build_workspace",
    "find_leftovers",
    "list_images",
    "prune",
    "pull",
    "push",
    "remove_leftovers",
    "resolve",
    "runtime_image",
    "runtime_name",
    "runtime_volumes",
    "tag",
]

# Most programs need a path or an error from here, and build nothing.
_MODULES = {
    "BuiltImage": "catalog",
    "Image": "catalog",
    "ImageError": "errors",
    "Leftover": "leftovers",
    "OnProgress": "progress",
    "PYTHON": "definition",
    "Progress": "progress",
    "ROOT": "definition",
    "bake": "dockerfile",
    "build_dockerfile": "dockerfile",
    "build_workspace": "build",
    "find_leftovers": "leftovers",
    "list_images": "catalog",
    "prune": "leftovers",
    "pull": "registry",
    "push": "registry",
    "remove_leftovers": "leftovers",
    "resolve": "build",
    "runtime_image": "build",
    "runtime_name": "build",
    "runtime_volumes": "volumes",
    "tag": "registry",
}

if not TYPE_CHECKING:
    __getattr__ = exporter(__name__, _MODULES)
