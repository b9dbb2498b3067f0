import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandbox_agent.shared.screen import Screen

PIECES = [
    *(
        b"\x1b",
        b"\x1b[",
        b"\x1b]",
        b"\x1bP",
        b"\x1b\\",
        b"\x1b(0",
        b"\x1b7",
        b"\x1b8",
        b"\x1bM",
        b"\x07",
        b"\r\n",
    ),
    *(b"?", b">", b";", b":", b"1", b"6", b"9999", b"1049", b"\t", b"\b", "界́é\x9b".encode()),
    *(bytes([letter]) for letter in b"@ABCDGHJKLMPSTXbcdghlmnrsu"),
]


def shown(data, columns=10, rows=3):
    screen = Screen(columns, rows)
    screen.feed(data.encode())
    return screen.text()


@pytest.mark.parametrize(
    ("data", "text"),
    [
        ("a\x1b[38:2::1:2:3mb\x1b[>4;2m\x1b[?4mc\x1b[2 qd\x1b[=5ue", "abcde"),
        ("a\x1bP+q544e\x1b\\b\x1b]8;;http://x\x07c\x1b_G\x1b\\d", "abcd"),
        ("old\x1b[?1049h\x1b[Hnew", "new"),
        ("old\x1b[?1049h\x1b[2;5Hnew\x1b[?1049l!", "old!"),
        ("1\r\n2\r\n3\x1b[S", "2\n3"),
        ("1\r\n2\r\n3\x1b[2T", "\n\n1"),
        ("1\x1b[3H3\x1b[H\x1b[M", "\n3"),
        ("=\x1b[4b", "====="),
        ("\x1b(0lqk\x1b(Bq", "┌─┐q"),
        ("a\x1b7b\x1b8c\x1b8d", "ad"),
        ("kept\x1b[3J", "kept"),
        ("123456789界", "123456789\n界"),
        ("界x\u200dy\x01z\x9bw", "界x\u200dyzw"),
        ("\r\n".join(map(str, range(1000))), "997\n998\n999"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_what_xterm_would_show(data, text):
    assert shown(data) == text


def test_fewer_rows_keep_the_cursors_line():
    screen = Screen(10, 5)
    screen.feed(b"1\r\n2\r\n3")
    screen.resize(8, 3)
    assert screen.text() == "1\n2\n3"
    screen.resize(8, 2)
    assert (screen.text(), screen.cursor) == ("2\n3", (1, 1))


def test_an_answer_says_where_its_query_ended():
    screen = Screen(10, 5)
    assert screen.feed(b"ab\x1b[") == []
    assert screen.feed(b"6nc\x1b[c") == [(2, b"\x1b[1;3R"), (6, b"\x1b[?6c")]


@given(st.lists(st.sampled_from(PIECES), max_size=60), st.integers(1, 7))
def test_any_output_gives_plain_text_wherever_it_is_split(pieces, step):
    data, whole, split = b"".join(pieces), Screen(6, 4, history=2), Screen(6, 4, history=2)
    whole.feed(data)
    for start in range(0, len(data), step):
        split.feed(data[start : start + step])
    assert whole.text() == split.text()
    assert not any(
        character < " " or "\x7f" <= character <= "\x9f" for character in whole.text().replace("\n", "")
    )
