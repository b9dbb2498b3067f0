"""The HTTP proxy through which the host itself reaches the world, if its variables name one."""

import asyncio
import base64
import ssl
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

from sandbox_agent.shared.channel import CHUNK_BYTES
from sandbox_agent.shared.streams import SocketStream


@dataclass(frozen=True, slots=True)
class UpstreamProxy:
    """A proxy's address, and the headers that authenticate to it."""

    host: str
    port: int
    uses_tls: bool
    headers: tuple[tuple[bytes, bytes], ...] = field(repr=False)

    async def connect(self) -> SocketStream:
        """Open a connection to the proxy. Raises OSError."""
        tls = ssl.create_default_context() if self.uses_tls else None
        return SocketStream(*await asyncio.open_connection(self.host, self.port, ssl=tls, limit=CHUNK_BYTES))


def find_upstream(url: str) -> UpstreamProxy | None:
    """The HTTP proxy for a URL, by `http_proxy`, `https_proxy`, `all_proxy` and `no_proxy`.

    Raises:
        ValueError: The variable is malformed.
    """
    from urllib.request import getproxies_environment

    proxies = getproxies_environment()
    if not (address := proxies.get(urlsplit(url).scheme) or proxies.get("all")):
        return None
    from requests.utils import should_bypass_proxies

    parts = urlsplit(address if "://" in address else f"http://{address}")
    if parts.scheme not in ("http", "https") or should_bypass_proxies(url, None):
        return None
    if not parts.hostname:
        raise ValueError("The proxy's address has no host.")
    login = base64.b64encode(f"{unquote(parts.username or '')}:{unquote(parts.password or '')}".encode())
    headers = ((b"Proxy-Authorization", b"Basic " + login),) if parts.username else ()
    uses_tls = parts.scheme == "https"
    return UpstreamProxy(parts.hostname, parts.port or (443 if uses_tls else 80), uses_tls, headers)
