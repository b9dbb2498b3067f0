"""Builds what `images/` describes: the agent's runtime, and images to work in.

Every function blocks, takes a `docker.APIClient`, and may be called by many threads and processes at once.
"""

from harness.images.build import build_workspace, resolve, runtime_image, runtime_name
from harness.images.catalog import BuiltImage, Image, list_images
from harness.images.definition import PYTHON, ROOT
from harness.images.errors import ImageError
from harness.images.progress import OnProgress, Progress
from harness.images.registry import pull, push, tag
from harness.images.volumes import runtime_volumes

__all__ = [
    "PYTHON",
    "ROOT",
    "BuiltImage",
    "Image",
    "ImageError",
    "OnProgress",
    "Progress",
    "build_workspace",
    "list_images",
    "pull",
    "push",
    "resolve",
    "runtime_image",
    "runtime_name",
    "runtime_volumes",
    "tag",
]
