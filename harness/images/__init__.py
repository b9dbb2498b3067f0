"""Builds what `images/` describes: the agent's runtime, and images to work in.

Every function blocks, takes a `docker.APIClient`, and may be called by many threads and processes at once.
"""

from typing import TYPE_CHECKING

from harness.lazy import exporter

if TYPE_CHECKING:
    from harness.images.build import build_workspace as build_workspace
    from harness.images.build import resolve as resolve
    from harness.images.build import runtime_image as runtime_image
    from harness.images.build import runtime_name as runtime_name
    from harness.images.catalog import BuiltImage as BuiltImage
    from harness.images.catalog import Image as Image
    from harness.images.catalog import list_images as list_images
    from harness.images.definition import PYTHON as PYTHON
    from harness.images.definition import ROOT as ROOT
    from harness.images.dockerfile import bake as bake
    from harness.images.dockerfile import build_dockerfile as build_dockerfile
    from harness.images.errors import ImageError as ImageError
    from harness.images.leftovers import Leftover as Leftover
    from harness.images.leftovers import find_leftovers as find_leftovers
    from harness.images.leftovers import prune as prune
    from harness.images.leftovers import remove_leftovers as remove_leftovers
    from harness.images.progress import OnProgress as OnProgress
    from harness.images.progress import Progress as Progress
    from harness.images.registry import pull as pull
    from harness.images.registry import push as push
    from harness.images.registry import tag as tag
    from harness.images.volumes import runtime_volumes as runtime_volumes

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

__all__ = list(_MODULES)

if not TYPE_CHECKING:
    __getattr__ = exporter(__name__, _MODULES)
