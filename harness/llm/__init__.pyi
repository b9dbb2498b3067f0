# The package's exports. `__init__.py` reads this file, and imports each when it is first used.

from .gate import RateGate as RateGate
from .open import open_adapter as open_adapter
