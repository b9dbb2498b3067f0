# The package's exports. `__init__.py` reads this file, and imports each when it is first used.

from .allowlist import Allowlist as Allowlist
from .gate import Ask as Ask
from .gate import OnRefused as OnRefused
from .gate import Resolve as Resolve
from .server import EgressServer as EgressServer
