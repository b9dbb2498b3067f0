from farhand.chat.markdown import Styler


def test_prose_is_styled_and_no_character_of_code_is_lost():
    lines = ["# Plan", "**Now** `f(**a, **b)` 2**3**4", "````md", "```", "**x** " * 99, "````", "plain"]
    assert list(map(Styler().whole, lines)) == [
        [("bold", "# Plan")],
        ["", ("bold", "Now"), " ", ("cyan", "`f(**a, **b)`"), " 2**3**4"],
        [("dim", "````md")],
        [("cyan", "```")],
        [("cyan", "**x** " * 99)],
        [("dim", "````")],
        ["plain"],
    ]
