import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.text import clean, harmless, one_line


@pytest.mark.parametrize(
    ("noisy", "seen"),
    [
        ("\x1b[1;31mred\x1b(B\x1b[m\a", "red"),
        ("a\r\nb\r\r\n", "a\nb\n"),
        ("10%\r100%\r    \r", "100%"),
        ("10%\x1b[1G20%", "20%"),
        ("kept\na 1\nb 1\x1b[2K\x1b[1A\x1b[2Ka 2\nb 2", "kept\na 2\nb 2"),
        ("\x1b]8;;https://example.org\x1b\\link\x1b]8;;\x1b\\", "link"),
        ("\x1b]0;never closed\nnext", "0;never closed\nnext"),
        ("B\bBold |\b/\b-\b", "Bold -"),
        ("a\0b\x1b", "a␀b␛"),
    ],
)
def test_clean_shows_what_a_terminal_would(noisy, seen):
    assert clean(noisy) == seen


@given(st.text(st.characters(exclude_categories=["Cc", "Cs"], include_characters="\t\n")))
def test_clean_leaves_plain_text_alone(text):
    assert clean(text + "\x1b[0m") == text


@given(st.text(st.characters(max_codepoint=0xA0) | st.characters(categories=["Cs", "Cf"])))
def test_nothing_harmless_can_steer_a_terminal(text):
    for character in set(harmless(text)) - set("\t\n"):
        assert unicodedata.category(character) not in ("Cc", "Cs")
        assert unicodedata.bidirectional(character) not in ("RLO", "LRO", "RLE", "LRE", "RLI", "LRI")


def test_harmless_hides_nothing():
    assert harmless("rm -rf x\r\x1b[2Kls \u202e") == "rm -rf x␍␛[2Kls \\u202e"
    assert one_line("a\n  b " * 9, 6) == "a b a…"


@pytest.mark.timeout(30)
@pytest.mark.parametrize("piece", ["\x1b]", "\x1b[1", "\x1b ", "1", " ", "\r", "a\b", "x\n\x1b[A\x1b[K"])
def test_hostile_output_takes_linear_time(piece):
    noise = "\x1b[" + piece * 200_000
    assert len(clean(noise)) <= len(noise)
