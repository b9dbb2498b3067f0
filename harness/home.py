"""Where Farhand keeps things on the host."""

import os
from pathlib import Path

import platformdirs


def state_folder() -> Path:
    """Sessions and checkpoints: the user's data, which nobody else may read."""
    folder = Path(os.environ.get("FARHAND_HOME") or platformdirs.user_state_path("farhand"))
    folder = folder.expanduser().absolute()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def session_folder(name: str) -> Path:
    """Holds what a session keeps outside its store. It is not made here."""
    return state_folder() / "workspaces" / name


def cache_folder() -> Path:
    """Downloads and build products: all of it can be made again."""
    return platformdirs.user_cache_path("farhand", ensure_exists=True)
