"""Turns picture files into what a model can be shown. Pillow is loaded only in a child process."""

MAX_SIDE = 2000
MAX_BYTES = 3_750_000
"""With MAX_SIDE, what every provider accepts."""
