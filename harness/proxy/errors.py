"""The errors of the connection to a sandbox's agent."""

from harness.errors import HarnessError


class ProxyError(HarnessError):
    """The base class of errors about the connection to an agent, or a stream on it."""


class SandboxGoneError(ProxyError):
    """The sandbox has ended, or its agent never answered."""


class SandboxSilentError(SandboxGoneError):
    """The agent did not answer, and nothing shows that its sandbox has ended."""


class AuthenticationError(ProxyError):
    """The agent refused the token."""


class ProtocolError(ProxyError):
    """The two ends share no protocol version, or one of them broke its rules."""


class ProxyClosedError(ProxyError):
    """The host closed its connection. Operations go on in the sandbox."""


class TransferError(ProxyError):
    """An operation's streamed input or output cannot be delivered whole."""
