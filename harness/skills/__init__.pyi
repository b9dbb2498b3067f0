# The package's exports. `__init__.py` reads this file, and imports each when it is first used.

from .discovery import FoundSkills as FoundSkills
from .discovery import find_skills as find_skills
from .files import Instructions as Instructions
from .files import read_instructions as read_instructions
from .install import install_skills as install_skills
from .skill import FileWarning as FileWarning
from .skill import Skill as Skill
