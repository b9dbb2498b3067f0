"""What the released manual showed is still there."""

import pkgutil
import re
import sys
from pathlib import Path

import pytest

from farhand.main import main

LINES = [line.split() for line in Path(__file__).with_name("released.txt").read_text().splitlines()[1:]]


@pytest.mark.parametrize("line", [line for line in LINES if line[0] != "farhand"], ids=lambda line: line[0])
def test_a_name_can_be_imported_and_has_its_members(line):
    name, *members = line
    found = pkgutil.resolve_name(name)
    declared = {
        each for base in getattr(found, "__mro__", ()) for each in getattr(base, "__annotations__", ())
    }
    assert set(members) <= declared.union(dir(found))


@pytest.mark.parametrize("line", [line for line in LINES if line[0] == "farhand"], ids=lambda line: line[1])
def test_a_command_has_its_options(line, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [*(word for word in line if not word.startswith("--")), "--help"])
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    with pytest.raises(SystemExit, match="0"):
        main()
    listed = re.findall(r"(?m)^  (?:-\w, )?(--[a-z-]+)", capsys.readouterr().out)
    assert {word for word in line if word.startswith("--")} <= set(listed)
