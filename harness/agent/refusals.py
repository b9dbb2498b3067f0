"""Tells the model which hosts its commands were refused, since programs often hide the proxy's words."""

from dataclasses import replace

from harness.coordinator.intake import Intake
from harness.coordinator.state import State
from harness.sandbox import Hooks
from harness.session.inputs import Note
from harness.text import one_line

_MOST_IN_A_TURN = 10


def telling_the_model(hooks: Hooks, intake: Intake, state: State) -> Hooks:
    turn = state.turn
    told: set[str] = set()

    def refused(host: str, port: int) -> None:
        nonlocal turn
        if turn != state.turn:
            turn = state.turn
            told.clear()
        if host not in told and len(told) < _MOST_IN_A_TURN:
            told.add(host)
            where = f"{one_line(host, 253)} (port {port})"
            intake.offer(Note(text=f"[Farhand refused {where}. Only the user can allow a host.]"))
        if hooks.host_refused:
            hooks.host_refused(host, port)

    return replace(hooks, host_refused=refused)
