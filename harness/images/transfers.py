"""Prepares a Docker client for requests that move whole images: loads, pulls, pushes, exports and builds."""

from __future__ import annotations

import shutil
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from docker import APIClient


def for_transfers(api: APIClient) -> APIClient:
    """Return a view of `api`, on the same connections, that has no timeout and skips missing helpers.

    The engine can be silent for minutes while it unpacks or commits a large image.
    """
    from docker.auth import AuthConfig, load_config

    class Credentials(AuthConfig):
        is_empty = False  # Or docker-py would read the file again, helpers and all.

    view = object.__new__(type(api))
    vars(view).update(vars(api), timeout=None)
    # The client's own copy holds what `api.login` added.
    known = vars(api)["_auth_configs"]
    known = load_config() if known.is_empty else known
    vars(view)["_auth_configs"] = Credentials(without_missing_helpers(known), api.credstore_env)
    return view


def without_missing_helpers(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return Docker's `config.json` without the credential helpers that are not installed.

    Docker Desktop leaves its name there when it is removed, and public images need no credentials.
    """
    usable = dict(config)
    if (store := usable.get("credsStore")) and not _is_installed(store):
        del usable["credsStore"]
    if helpers := usable.get("credHelpers"):
        usable["credHelpers"] = {registry: name for registry, name in helpers.items() if _is_installed(name)}
    return usable


def _is_installed(helper: str) -> bool:
    return shutil.which(f"docker-credential-{helper}") is not None
