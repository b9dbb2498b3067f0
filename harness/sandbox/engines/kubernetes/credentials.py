"""Loads a cluster's address and credentials from a kubeconfig or a service account, as kubectl does."""

import asyncio
import os
import re
import ssl
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import yaml

from harness.concurrency import in_thread
from harness.sandbox.errors import EngineUnavailableError

_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_FRESH_SECONDS = 300
"""A token in a file is replaced well before it expires. A refused one is read again at once."""


@dataclass(frozen=True, slots=True)
class Credentials:
    """All that a request needs to reach the API server and authenticate."""

    server: str
    namespace: str
    headers: dict[str, str] = field(repr=False)
    tls: ssl.SSLContext
    tls_name: str | None
    proxy: str | None
    expires: float


_loaded: dict[tuple[str, str | None], Credentials] = {}
_loading = threading.Lock()


class CredentialSource:
    """Loads credentials, and caches them for all of a process's sandboxes until they expire."""

    def __init__(self, kubeconfig: str | None, context: str | None) -> None:
        named = kubeconfig or os.environ.get("KUBECONFIG")
        self._may_be_inside = not named and not context
        self._paths = named or "~/.kube/config"
        self._context = context

    async def get(self, refused: Credentials | None = None) -> Credentials:
        """Return current credentials, loading them again if the cached ones are those in `refused`."""
        return self._usable(refused) or await in_thread(self._reload, refused)

    def _usable(self, refused: Credentials | None) -> Credentials | None:
        found = _loaded.get((self._paths, self._context))
        return found if found and found is not refused and time.time() < found.expires else None

    def _reload(self, refused: Credentials | None) -> Credentials:
        with _loading:
            if not (found := self._usable(refused)):
                try:
                    found = _loaded[self._paths, self._context] = asyncio.run(self._load())
                except EngineUnavailableError:
                    raise
                except Exception as error:  # A bad file or plug-in raises errors of many kinds.
                    raise EngineUnavailableError(
                        f"Cannot use the kubeconfig {self._paths}: {_describe(error)}. "
                        "Check that `kubectl get pods` works with it."
                    ) from None
            return found

    async def _load(self) -> Credentials:
        from kubernetes_asyncio import client, config

        settings: Any = client.Configuration()
        expires = time.time() + _FRESH_SECONDS
        if files := _read(self._paths):
            # Of several files kubectl heeds the first that names a context, and the library the last.
            contexts = (self._context, *(content.get("current-context") for content in files.values()))
            context = next(filter(None, contexts), None)
            loader = await config.load_kube_config(
                os.pathsep.join(files), context, settings, persist_config=False
            )
            namespace = (loader.current_context or {})["context"].get("namespace") or "default"
            if expiry := getattr(loader, "exec_plugin_expiry", None):
                expires = expiry.timestamp() - 10
        elif self._may_be_inside and "KUBERNETES_SERVICE_HOST" in os.environ:
            config.load_incluster_config(settings)
            namespace = _OWN_NAMESPACE.read_text().strip()
        else:
            raise EngineUnavailableError(
                f"There is no kubeconfig at {self._paths}. Set KUBECONFIG, or the engine option `kubeconfig`."
            )
        token = settings.api_key.get("BearerToken")
        headers = {"Authorization": token.strip()} if token else {}
        return Credentials(
            settings.host,
            namespace,
            headers,
            _tls(settings),
            settings.tls_server_name,
            settings.proxy or _proxy(settings.host),
            expires,
        )


def _read(paths: str) -> dict[str, Any]:
    """Like kubectl, pass over files that are missing or empty."""
    named = (Path(path).expanduser() for path in paths.split(os.pathsep))
    found = {str(path): yaml.safe_load(path.read_bytes()) for path in named if path.is_file()}
    return {path: content for path, content in found.items() if content}


def _describe(error: Exception) -> str:
    """These errors quote lines and entries of the file, and so perhaps a token."""
    if mark := getattr(error, "problem_mark", None):
        return f"line {mark.line + 1} is not valid YAML"
    return re.sub(r"/\{.*\}", "", str(error)).rstrip(".")


def _proxy(server: str) -> str | None:
    """From HTTPS_PROXY and NO_PROXY. Like kubectl, never for this machine itself."""
    from requests.utils import get_environ_proxies, select_proxy

    if urlsplit(server).hostname in ("localhost", "127.0.0.1", "::1"):
        return None
    return select_proxy(server, get_environ_proxies(server))


def _tls(settings: Any) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=settings.ssl_ca_cert)
    # Python 3.13 would refuse the authorities of many clusters, which kubectl accepts.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if settings.cert_file:
        context.load_cert_chain(settings.cert_file, settings.key_file)
    if not settings.verify_ssl:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    return context
