"""Runs a kubeconfig's credential plug-in, by the ExecCredential protocol."""

import base64
import json
import math
import os
import shutil
import subprocess
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from harness.sandbox.engines.kubernetes.kubeconfig import Kubeconfig, KubeconfigEntry, KubeconfigError

_CLUSTER_KEYS = ("server", "tls-server-name", "insecure-skip-tls-verify", "proxy-url", "disable-compression")
_EXTENSION = "client.authentication.k8s.io/exec"


@dataclass(frozen=True, slots=True, repr=False)
class Login:
    """What proves who a user is, and until when."""

    authorization: str | None = None
    certificate: bytes | None = None
    key: bytes | None = None
    expires: float = math.inf


def run_plugin(config: Kubeconfig) -> Login:
    """Run the user's plug-in, and wait for it. It has this process's stderr, where it may prompt."""
    plugin = config.user.get("exec")
    is_interactive = _is_interactive(plugin)
    request: dict[str, Any] = {"interactive": is_interactive}
    if plugin.get("provideClusterInfo"):
        request["cluster"] = _cluster_info(config.cluster)
    info = {"apiVersion": plugin["apiVersion"], "kind": "ExecCredential", "spec": request}
    own = {entry["name"]: str(entry["value"]) for entry in plugin.get("env") or ()}
    done = subprocess.run(
        [_program(plugin, config.user), *map(str, plugin.get("args") or ())],
        env={**os.environ, **own, "KUBERNETES_EXEC_INFO": json.dumps(info)},
        stdin=None if is_interactive else subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        check=False,
    )
    if done.returncode:
        raise KubeconfigError(f"its plug-in {plugin['command']} failed with status {done.returncode}")
    try:
        return _login(json.loads(done.stdout)["status"])
    except (ValueError, KeyError, TypeError):
        raise KubeconfigError(f"its plug-in {plugin['command']} printed no token or certificate") from None


def _program(plugin: dict[str, Any], user: KubeconfigEntry) -> str:
    """The plug-in's absolute path. It never depends on the current directory, which may be a project's."""
    command = plugin["command"]
    folders = os.pathsep.join(filter(os.path.isabs, os.get_exec_path()))
    if found := shutil.which(user.path(command) if os.sep in command else command, path=folders):
        return os.fspath(found)
    hint = " ".join((plugin.get("installHint") or "").split())
    raise KubeconfigError(f"its plug-in {command} was not found" + (f" ({hint})" if hint else ""))


def _is_interactive(plugin: dict[str, Any]) -> bool:
    mode = plugin.get("interactiveMode")
    if mode == "Always" and not os.isatty(0):
        raise KubeconfigError(f"its plug-in {plugin['command']} needs stdin to be a terminal")
    return mode != "Never" and os.isatty(0)


def _cluster_info(cluster: KubeconfigEntry) -> dict[str, Any]:
    info = {key: cluster.get(key) for key in _CLUSTER_KEYS if cluster.get(key)}
    if authority := cluster.content("certificate-authority"):
        info["certificate-authority-data"] = base64.b64encode(authority).decode()
    extensions = {entry["name"]: entry.get("extension") for entry in cluster.get("extensions") or ()}
    return info | {"config": extensions.get(_EXTENSION)}


def _login(status: dict[str, str]) -> Login:
    token, expiry = status.get("token"), status.get("expirationTimestamp")
    has_certificate = not token or bool(status.get("clientCertificateData"))
    return Login(
        f"Bearer {token.strip()}" if token else None,
        status["clientCertificateData"].encode() if has_certificate else None,
        status["clientKeyData"].encode() if has_certificate else None,
        datetime.fromisoformat(expiry).timestamp() if expiry else math.inf,
    )
