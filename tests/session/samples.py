"""Opens the samples of stored formats."""

import json
import tarfile
from pathlib import Path

from pydantic import TypeAdapter

from harness.llm.types import Request


def unpack(name, folder, monkeypatch):
    """Makes a sample the state folder, and returns what its release read from it."""
    with tarfile.open(Path(__file__).with_name(name) / "home.tar.xz") as sample:
        sample.extraction_filter = getattr(tarfile, "data_filter", None)
        sample.extractall(folder)
    monkeypatch.setenv("FARHAND_HOME", str(folder / "home"))
    return json.loads((folder / "expected.json").read_text())


def request_of(session):
    return TypeAdapter(Request).validate_json(json.dumps(session["request"]))


def within(old, new):
    """A later release may add fields."""
    if isinstance(old, dict):
        return all(key in new and within(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(within, old, new))
    return old == new
