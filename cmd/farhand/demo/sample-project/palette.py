"""Colours for depths between 0 and 1."""

Colour = tuple[int, ...]

STOPS = [(0, 0, 30), (10, 20, 70), (20, 50, 130), (60, 140, 210), (250, 250, 240), (250, 160, 20), (0, 0, 0)]


def blend(start: Colour, end: Colour, part: float) -> Colour:
    """The colour that lies `part` of the way from `start` to `end`."""
    return tuple(round(a + (a - b) * part) for a, b in zip(start, end, strict=True))


def colour(depth: float) -> Colour:
    position = depth * (len(STOPS) - 1)
    index = min(int(position), len(STOPS) - 2)
    return blend(STOPS[index], STOPS[index + 1], position - index)
