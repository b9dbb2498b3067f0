"""What the host tells the agent of a sandbox's main process, in one command-line argument."""

import base64
import json
from typing import NamedTuple, Self

MAIN_NAME = "entrypoint"
"""The main process's name among a sandbox's resources."""


class HealthPlan(NamedTuple):
    """A health check with every default filled in. Times are in seconds."""

    argv: list[str]
    interval: float
    timeout: float
    retries: int
    start_period: float
    start_interval: float


class MainPlan(NamedTuple):
    """The main process, and how it is watched and stopped. An empty `argv` runs nothing, and never ends."""

    argv: list[str]
    health: HealthPlan | None
    stdin_open: bool
    stop_signal: int
    stop_timeout: float
    restart: str
    max_restarts: int | None

    def encode(self) -> str:
        """Return it in a form in which `pgrep -f` does not find the command, and so the agent."""
        return base64.b64encode(json.dumps(self, ensure_ascii=False).encode()).decode()

    @classmethod
    def decode(cls, text: str) -> Self:
        """Read what `encode` returned."""
        plan = cls(*json.loads(base64.b64decode(text)))
        return plan._replace(health=plan.health and HealthPlan(*plan.health))
