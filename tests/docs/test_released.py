"""What the released manual showed is still there."""

import hashlib
import pkgutil
import re
import sys
from pathlib import Path

import pytest

from farhand.main import main
from tests.docs.test_manual import PAGES, blocks


def words_of(name):
    return [line.split() for line in Path(__file__).with_name(name).read_text().splitlines()[1:]]


LINES = words_of("released.txt")


@pytest.mark.parametrize("line", words_of("released_examples.txt"), ids=lambda line: line[0])
def test_an_example_still_stands_word_for_word_in_the_manual_whose_examples_are_run(line):
    """To take one out of the manual, first give it a test of its own."""
    examples = (text for page in PAGES for text in blocks(page, "python"))
    assert set(line[1:]) <= {hashlib.sha256(text.encode()).hexdigest()[:12] for text in examples}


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
