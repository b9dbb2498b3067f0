# The package's exports. `__init__.py` reads this file, and imports each when it is first used.

from .errors import AuthenticationError as AuthenticationError
from .errors import ProtocolError as ProtocolError
from .errors import ProxyClosedError as ProxyClosedError
from .errors import ProxyError as ProxyError
from .errors import SandboxGoneError as SandboxGoneError
from .errors import SandboxSilentError as SandboxSilentError
from .errors import TransferError as TransferError
from .manager import ProxyManager as ProxyManager
