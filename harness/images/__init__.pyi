# The package's exports. `__init__.py` reads this file, and imports each when it is first used.

from .build import build_workspace as build_workspace
from .build import resolve as resolve
from .build import runtime_image as runtime_image
from .build import runtime_name as runtime_name
from .catalog import BuiltImage as BuiltImage
from .catalog import Image as Image
from .catalog import list_images as list_images
from .definition import PYTHON as PYTHON
from .definition import ROOT as ROOT
from .dockerfile import bake as bake
from .dockerfile import build_dockerfile as build_dockerfile
from .errors import ImageError as ImageError
from .leftovers import Leftover as Leftover
from .leftovers import find_leftovers as find_leftovers
from .leftovers import prune as prune
from .leftovers import remove_leftovers as remove_leftovers
from .progress import OnProgress as OnProgress
from .progress import Progress as Progress
from .registry import pull as pull
from .registry import push as push
from .registry import tag as tag
from .volumes import runtime_volumes as runtime_volumes
