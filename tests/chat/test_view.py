from farhand.chat.markdown import MarkdownStyler
from farhand.chat.view import ChatView
from farhand.display import terminal
from farhand.display.session import wrap
from harness.session import events


def test_a_reply_shows_as_it_arrives_and_a_steer_comes_after_what_had_arrived(capsys):
    view = ChatView(lambda: None, str)
    view(events.TurnBegan(at=0, turn=1, still_running=()))
    view(events.Streamed(at=0, kind="text", text="First line.\nHalf a \x1b[2J"))
    assert terminal.render(view.live_lines(working=True)[0], colour=False) == "Half a ␛[2J"
    assert capsys.readouterr().out == "\nFirst line.\n"
    view(events.UserSaid(at=1, id="1", text="Wait"))
    assert capsys.readouterr().out == "Half a ␛[2J\n\n> Wait\n"


def test_lines_break_between_words_by_columns(monkeypatch):
    monkeypatch.setenv("COLUMNS", "10")
    assert wrap("  ab 日本語 日本 a-word-too-long") == "  ab\n日本語\n日本\na-word-too-long"


def test_prose_is_styled_and_no_character_of_code_is_lost():
    lines = ["# Plan", "**Now** `f(**a, **b)` 2**3**4", "````md", "```", "**x** " * 99, "````", "plain"]
    assert list(map(MarkdownStyler().whole, lines)) == [
        [("bold", "# Plan")],
        ["", ("bold", "Now"), " ", ("cyan", "`f(**a, **b)`"), " 2**3**4"],
        [("dim", "````md")],
        [("cyan", "```")],
        [("cyan", "**x** " * 99)],
        [("dim", "````")],
        ["plain"],
    ]
