# The package's exports. `__init__.py` reads this file, and imports each when it is first used.

from .managers import ManagerConformance as ManagerConformance
from .model import Reply as Reply
from .model import Script as Script
from .model import ScriptedModel as ScriptedModel
from .model import bash as bash
from .model import call as call
from .model import reply as reply
from .stores import StoreConformance as StoreConformance
