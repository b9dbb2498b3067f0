"""Fills in what the flags leave unset, from FARHAND_* environment variables and then from config.toml."""

import os
import tomllib
from pathlib import Path
from typing import TypeVar

import platformdirs

from farhand.options.base import OptionGroup
from farhand.options.groups import RunOptions
from harness.errors import UsageError

T = TypeVar("T", bound=OptionGroup)


def with_settings(flags: T) -> T:
    """The flags, over the environment variables, over the user's config.toml. No other file is read."""
    return flags.over(_from_variables()).over(_from_file(config_file()))


def config_file() -> Path:
    """The path of the user's config.toml, which need not exist."""
    folder = os.environ.get("FARHAND_HOME") or platformdirs.user_config_path("farhand")
    return Path(folder).expanduser() / "config.toml"


def _variable(name: str) -> str:
    return f"FARHAND_{name.upper()}"


def _from_variables() -> OptionGroup:
    values = {name: value for name in RunOptions.model_fields if (value := os.environ.get(_variable(name)))}
    return RunOptions.parse(values, _variable)


def _from_file(path: Path) -> OptionGroup:
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        values = {}
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8. Save it with that encoding.") from None
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from None
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
    return RunOptions.parse(values, lambda key: f"{path}: {key}")
