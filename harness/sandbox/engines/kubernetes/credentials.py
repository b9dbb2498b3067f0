"""Loads a cluster's address and credentials from a kubeconfig or a service account, as kubectl does."""

import base64
import os
import ssl
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote, urlsplit

from harness.concurrency import in_thread
from harness.sandbox.engines.kubernetes.exec_plugin import Login, run_plugin
from harness.sandbox.engines.kubernetes.kubeconfig import (
    Kubeconfig,
    KubeconfigEntry,
    KubeconfigError,
    read_files,
    select,
    split_paths,
)
from harness.sandbox.errors import EngineUnavailableError

_SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_FRESH_SECONDS = 300
"""A token in a file is replaced well before it expires. A refused one is read again at once."""
_MARGIN_SECONDS = 10


@dataclass(frozen=True, slots=True)
class Credentials:
    """All that a request needs to reach the API server and authenticate."""

    server: str
    namespace: str
    headers: list[tuple[str, str]] = field(repr=False)
    tls: ssl.SSLContext
    tls_name: str | None
    proxy: str | None
    expires: float


_loaded: dict[tuple[tuple[Path, ...], str | None], Credentials] = {}
_loading = threading.Lock()


class CredentialSource:
    """Loads credentials, and caches them for all of a process's sandboxes until they expire."""

    def __init__(self, kubeconfig: str | None, context: str | None) -> None:
        named = kubeconfig or os.environ.get("KUBECONFIG")
        self._may_be_inside = not named and not context
        self._named = named or "~/.kube/config"
        self._paths = split_paths(self._named)
        self._context = context

    async def get(self, refused: Credentials | None = None) -> Credentials:
        """Return current credentials, loading them again if the cached ones are those in `refused`."""
        return self._usable(refused) or await in_thread(self._reload, refused)

    def _usable(self, refused: Credentials | None) -> Credentials | None:
        found = _loaded.get((self._paths, self._context))
        return found if found and found is not refused and time.time() < found.expires else None

    def _reload(self, refused: Credentials | None) -> Credentials:
        with _loading:
            if found := self._usable(refused):
                return found
            try:
                found = _loaded[self._paths, self._context] = _credentials(self._read())
            except (KubeconfigError, OSError, ValueError, LookupError, TypeError, AttributeError) as error:
                raise EngineUnavailableError(
                    f"Cannot use the kubeconfig {self._named}: {_describe(error)}. "
                    "Check that `kubectl get pods` works with it."
                ) from None
            return found

    def _read(self) -> Kubeconfig:
        if files := read_files(self._paths):
            return select(files, self._context)
        if self._may_be_inside and "KUBERNETES_SERVICE_HOST" in os.environ:
            return _own_account()
        raise EngineUnavailableError(
            f"There is no kubeconfig at {self._named}. Set KUBECONFIG, or the engine option `kubeconfig`."
        )


def _describe(error: Exception) -> str:
    if isinstance(error, KeyError):
        return f"{error} is missing"
    return str(error).rstrip(".") if isinstance(error, KubeconfigError | OSError) else "it is malformed"


def _own_account() -> Kubeconfig:
    """The service account of the pod that this process runs in."""
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"]
    server = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
    file = _SERVICE_ACCOUNT / "namespace"
    cluster = KubeconfigEntry("", file, {"server": server, "certificate-authority": "ca.crt"})
    return Kubeconfig(cluster, KubeconfigEntry("", file, {"tokenFile": "token"}), file.read_text().strip())


def _credentials(config: Kubeconfig) -> Credentials:
    cluster, login = config.cluster, _log_in(config)
    server = cluster.settings["server"].rstrip("/")
    server = server if "://" in server else f"https://{server}"
    headers = [("Authorization", login.authorization)] if login.authorization else []
    return Credentials(
        server,
        config.namespace,
        [*headers, *_impersonation(config.user)],
        _tls(cluster, login),
        cluster.get("tls-server-name"),
        cluster.get("proxy-url") or _proxy(server),
        login.expires - _MARGIN_SECONDS,
    )


def _log_in(config: Kubeconfig) -> Login:
    user = config.user
    if provider := user.get("auth-provider"):
        if provider["name"] != "oidc":
            raise KubeconfigError(f"kubectl has replaced the auth-provider {provider['name']} with a plug-in")
        from harness.sandbox.engines.kubernetes.oidc import oidc_login

        return oidc_login(user)
    authorization, certificate = _authorization(user), user.content("client-certificate")
    if user.get("exec") and not authorization and not certificate:
        return run_plugin(config)
    return Login(authorization, certificate, user.content("client-key"), time.time() + _FRESH_SECONDS)


def _authorization(user: KubeconfigEntry) -> str | None:
    file = user.get("tokenFile")
    if token := user.path(file).read_text() if file else user.get("token"):
        return f"Bearer {str(token).strip()}"
    if name := user.get("username"):
        return "Basic " + base64.b64encode(f"{name}:{user.get('password') or ''}".encode()).decode()
    return None


def _impersonation(user: KubeconfigEntry) -> Iterator[tuple[str, str]]:
    for key, header in (("as", "Impersonate-User"), ("as-uid", "Impersonate-Uid")):
        if user.get(key):
            yield header, str(user.get(key))
    for group in user.get("as-groups") or ():
        yield "Impersonate-Group", group
    for key, values in (user.get("as-user-extra") or {}).items():
        for value in values:
            yield f"Impersonate-Extra-{quote(key, safe='')}", value


def _proxy(server: str) -> str | None:
    """From HTTPS_PROXY and NO_PROXY. Like kubectl, never for this machine itself."""
    from requests.utils import get_environ_proxies, select_proxy

    if urlsplit(server).hostname in ("localhost", "127.0.0.1", "::1"):
        return None
    return select_proxy(server, get_environ_proxies(server))


def _tls(cluster: KubeconfigEntry, login: Login) -> ssl.SSLContext:
    authority = cluster.content("certificate-authority")
    context = ssl.create_default_context(cadata=authority.decode("ascii", "ignore") if authority else None)
    # Python 3.13 would refuse the authorities of many clusters, which kubectl accepts.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if login.certificate:
        # The ssl module reads a key only from a file.
        with tempfile.NamedTemporaryFile(buffering=0) as chain:
            chain.write(b"\n".join((login.certificate, login.key or b"")))
            context.load_cert_chain(chain.name)
    if cluster.get("insecure-skip-tls-verify"):
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    return context
