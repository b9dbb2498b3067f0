"""Configures the HTTP client under an SDK (proxies, certificates, timeouts), and explains its errors."""

import os
import ssl
from collections.abc import Iterator
from importlib import import_module
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

from harness.llm.endpoint import ModelEndpoint
from harness.llm.errors import ModelAccessError
from harness.llm.failures import AttemptError

_CONNECT_SECONDS = 10


def http_client(sdk: ModuleType, endpoint: ModelEndpoint) -> Any:
    """The client to give to `sdk`. Raises `ModelAccessError` if the environment's settings cannot work."""
    httpx = import_module("httpx2")
    # Keep-alives would defeat a read timeout, so each attempt has its own deadline instead.
    options = {"timeout": httpx.Timeout(None, connect=_CONNECT_SECONDS)}
    try:
        verify = httpx.create_ssl_context(
            trust_env=not (endpoint.is_loopback and endpoint.url.startswith("http:"))
        )
    except OSError as error:
        path = os.environ.get("SSL_CERT_FILE")
        raise ModelAccessError(
            f"Cannot read the certificates in SSL_CERT_FILE ({path}): {error.strerror}. Correct or unset it."
        ) from None
    try:
        # A proxy named in the environment cannot reach this machine's loopback.
        return sdk.DefaultAsyncHttpxClient(verify=verify, trust_env=not endpoint.is_loopback, **options)
    except (ValueError, httpx.InvalidURL):
        # The error quotes the URL, which may hold a password.
        names = " or ".join(_proxy_variables("http", "https", "all"))
        raise ModelAccessError(
            f"The proxy in {names} must be a URL that begins with http://, https://, socks5:// or socks5h://."
        ) from None


def network_failure(error: Exception, endpoint: ModelEndpoint) -> AttemptError:
    """Convert a network or sign-in error to an `AttemptError`, with advice on what to check."""
    httpx = import_module("httpx2")
    chain = list(_causes(error))
    text = next(filter(None, map(str, reversed(chain))), type(chain[-1]).__name__)
    transport = next((cause for cause in chain if isinstance(cause, httpx.RequestError)), None)
    socks = any(type(cause).__module__.startswith("socksio") for cause in chain)
    if transport is None and not socks and endpoint.vendor.cloud:
        return AttemptError(f"signing in failed ({error})", advice="Check {credentials}.", unreachable=True)
    if any(isinstance(cause, ssl.SSLCertVerificationError) for cause in chain):
        advice = "If you trust that server, set SSL_CERT_FILE to a file with its authority's certificate."
        return AttemptError(text, advice=advice, unreachable=True)
    if not socks and not isinstance(transport, httpx.ConnectError | httpx.ConnectTimeout | httpx.ProxyError):
        return AttemptError(text, cure="wait")
    url = urlsplit(endpoint.url)
    direct = endpoint.is_loopback or proxy_bypass(url.hostname or "")
    if any(isinstance(cause, ssl.SSLError) for cause in chain):
        advice = "Check that the server speaks HTTPS."
    elif not direct and (proxies := _proxy_variables(url.scheme or "https", "all")):
        advice = f"Check the proxy in {proxies[0]}, and the base URL."
    else:
        advice = "Check the base URL, and that the server is running."
    return AttemptError(text, cure="wait", advice=advice, unreachable=True)


def _proxy_variables(*schemes: str) -> list[str]:
    return [f"{scheme.upper()}_PROXY" for scheme in schemes if getproxies().get(scheme)]


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
