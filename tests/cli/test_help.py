import re
import sys

import pytest

from farhand.app.table import COMMANDS, GroupEntry
from farhand.main import main

PATHS = [(), *((name,) for name in COMMANDS)]
PATHS += [
    (name, each)
    for name, entry in COMMANDS.items()
    if isinstance(entry, GroupEntry)
    for each in entry.commands
]
PATHS += [("serve", "key", each) for each in ("add", "list", "revoke")]


@pytest.mark.parametrize("path", PATHS, ids=" ".join)
def test_every_help_has_an_example_of_its_own_command(path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["farhand", *path, "--help"])
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    with pytest.raises(SystemExit, match="0"):
        main()
    example = re.search(r"Examples?:\n(.+?)\n\n", capsys.readouterr().out, re.DOTALL)
    assert " ".join(["farhand", *path]) in example[1]


def test_version(farhand):
    assert re.fullmatch(r"farhand \d+\.\d+\.\d+\n", farhand("--version").out)


def test_a_mistyped_command_gets_a_suggestion(farhand):
    assert "Did you mean 'sessions'" in farhand("sesions", status=2).err
