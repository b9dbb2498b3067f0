"""Works out how soon each point escapes, from 0 (at once) to 1 (never)."""

import json
import math
import sys
from pathlib import Path

WIDTH, HEIGHT, STEPS = 360, 240, 200
CENTRE, SPAN = -0.748 + 0.1j, 0.008


def depth(point: complex) -> float:
    value = 0j
    for step in range(1, STEPS):
        value = value * value + point
        if abs(value) > 2:
            return round(math.log(step, STEPS), 3)
    return 1


if __name__ == "__main__":
    rows = []
    for y in range(HEIGHT):
        points = (CENTRE + complex(x - WIDTH / 2, HEIGHT / 2 - y) * SPAN / WIDTH for x in range(WIDTH))
        rows.append([depth(point) for point in points])
        if y % 30 == 29:
            print(f"\rrow {y + 1} of {HEIGHT}", end="", flush=True)
    Path(sys.argv[1]).write_text(json.dumps(rows))
    print(f"\nComputed {WIDTH} x {HEIGHT} points.")
