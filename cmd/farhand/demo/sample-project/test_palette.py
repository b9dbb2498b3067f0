import unittest

from palette import STOPS, blend, colour


class PaletteTest(unittest.TestCase):
    def test_the_shallowest_colour_is_the_first_stop(self) -> None:
        assert colour(0) == STOPS[0]

    def test_blend_halfway(self) -> None:
        halfway = blend((0, 0, 0), (200, 100, 50), 0.5)
        assert halfway == (100, 50, 25), halfway

    def test_every_colour_fits_in_bytes(self) -> None:
        channels = [channel for step in range(101) for channel in colour(step / 100)]
        assert set(channels) <= set(range(256)), (min(channels), max(channels))
