"""Gets an ID token for a kubeconfig's "oidc" provider, and saves the tokens that a refresh returns."""

import base64
import json
import os
import tempfile
import time
from typing import Any
from urllib.parse import quote_plus

import requests

from harness.locks import locked
from harness.sandbox.engines.kubernetes.exec_plugin import Login
from harness.sandbox.engines.kubernetes.kubeconfig import (
    KubeconfigEntry,
    KubeconfigError,
    read_files,
    section,
    write_file,
)

_MARGIN_SECONDS = 10
_TIMEOUT_SECONDS = 30


def oidc_login(user: KubeconfigEntry) -> Login:
    """The user's ID token, refreshed first if it has expired."""
    if login := _unexpired(user.get("auth-provider").get("config") or {}):
        return login
    file = user.file.resolve()
    # A refresh token may work only once, so one process spends it, and only if it can save the next.
    with locked(file.parent, f"the kubeconfig {file}"):
        files = read_files([file])
        settings = section(files, "user", user.name).get("auth-provider").get("config") or {}
        if login := _unexpired(settings):
            return login
        if not settings.get("refresh-token"):
            raise KubeconfigError("its OIDC token has expired, and it has no refresh token")
        if not os.access(file, os.W_OK) or not os.access(file.parent, os.W_OK):
            raise KubeconfigError("its OIDC token has expired, and a new one could not be saved in it")
        tokens = _refresh(KubeconfigEntry(user.name, user.file, settings))
        settings["refresh-token"] = tokens.get("refresh_token") or settings["refresh-token"]
        settings["id-token"] = tokens.get("id_token") or ""
        write_file(file, files[file])
    if not settings["id-token"]:
        raise KubeconfigError("its OIDC provider returned no ID token")
    return _login(settings["id-token"])


def _unexpired(settings: dict[str, Any]) -> Login | None:
    login = _login(settings["id-token"]) if settings.get("id-token") else None
    return login if login and login.expires > time.time() + _MARGIN_SECONDS else None


def _login(token: str) -> Login:
    try:
        _, claims, _ = token.split(".")
        expires = float(json.loads(base64.urlsafe_b64decode(claims + "=="))["exp"])
    except (ValueError, KeyError, TypeError):
        raise KubeconfigError("its OIDC token is not a JWT with an expiry") from None
    return Login(f"Bearer {token}", expires=expires)


def _refresh(provider: KubeconfigEntry) -> dict[str, str]:
    client, secret = provider.settings["client-id"], provider.get("client-secret") or ""
    grant = {"grant_type": "refresh_token", "refresh_token": provider.get("refresh-token")}
    discovery = provider.settings["idp-issuer-url"].rstrip("/") + "/.well-known/openid-configuration"
    with tempfile.NamedTemporaryFile(buffering=0) as authority:
        has_authority = authority.write(provider.content("idp-certificate-authority") or b"")
        access: dict[str, Any] = {"verify": authority.name if has_authority else True}
        access["timeout"] = _TIMEOUT_SECONDS
        (found := requests.get(discovery, **access)).raise_for_status()
        endpoint = found.json()["token_endpoint"]
        # Some providers want the client's credentials in a header, and others in the form.
        answer = requests.post(endpoint, grant, auth=(quote_plus(client), quote_plus(secret)), **access)
        if not answer.ok:
            form = {**grant, "client_id": client, "client_secret": secret or None}
            answer = requests.post(endpoint, form, **access)
    if not answer.ok:
        raise KubeconfigError(f"its OIDC provider refused the refresh token with status {answer.status_code}")
    tokens: dict[str, str] = answer.json()
    return tokens
