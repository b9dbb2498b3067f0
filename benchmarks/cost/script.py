"""The steps of a long coding session, drawn from a seed. They are the same for every agent."""

import math
import random
from dataclasses import dataclass

_SOURCE = "cat /usr/lib/python3*/[a-p]*.py"
_SOURCE_BYTES = 1_000_000
_LONGEST_OUTPUT = 40_000
_EDIT_SHARE = 0.2
_SLOW_SECONDS = 400


@dataclass(frozen=True, slots=True)
class Mix:
    """The distributions from which a script is drawn."""

    name: str
    median_output: int = 1200
    """In characters. Sizes are log-normal."""
    spread: float = 1.3
    looks_back: float = 0.2
    """The share of steps that need an earlier output."""
    slow: float = 0
    """The share of commands that outlast the cache."""


MIXES = (
    Mix("usual"),
    Mix("small outputs", median_output=400, spread=1.1),
    Mix("large outputs", median_output=4000, spread=1.0),
    Mix("often looks back", looks_back=0.5),
    Mix("some slow commands", slow=0.01),
)


@dataclass(frozen=True, slots=True)
class Step:
    """One turn of the script: what the model says, and the command that it runs."""

    says: str
    command: str
    heading: str
    """The first line of its output, which the command itself does not hold."""
    size: int
    """Of the rest of its output."""
    seconds: float
    """How long the command is taken to run."""
    needs: "Step | None"
    """The step whose output the model must see before it takes this one."""


def prose(characters: int) -> str:
    return ("This shows where the fault lies, so I will look there next. " * characters)[:characters].strip()


def draw(mix: Mix, seed: int, count: int) -> list[Step]:
    """Return `count` random steps. The same seed gives the same steps."""
    dice = random.Random(seed)

    def size(median: float, spread: float) -> int:
        return min(_LONGEST_OUTPUT, math.ceil(dice.lognormvariate(math.log(median), spread)))

    steps: list[Step] = []
    reads: list[Step] = []
    for number in range(count):
        needs = None
        if reads and dice.random() < mix.looks_back:
            # Half are of recent work, and half from anywhere in the session.
            back = dice.expovariate(1 / 10) if dice.random() < 0.5 else dice.uniform(0, len(reads))
            needs = reads[max(0, len(reads) - 1 - int(back))]
        command = f"printf 'step-%s:\\n' {number}; "
        if dice.random() < _EDIT_SHARE:
            printed = 0
            command += f"cat >/tmp/edit.txt <<'END'\n{prose(size(1200, 0.8))}\nEND"
        else:
            printed = size(mix.median_output, mix.spread)
            command += f"{_SOURCE} | tail -c +{dice.randrange(_SOURCE_BYTES)} | head -c {printed}"
        seconds = _SLOW_SECONDS if dice.random() < mix.slow else dice.lognormvariate(-0.5, 1)
        steps.append(Step(prose(size(250, 0.8)), command, f"step-{number}:", printed, seconds, needs))
        if printed:
            reads.append(steps[-1])
    return steps
