"""A picture whose four quarters show any wrong colour, turn or flip."""

import io

import pytest
from PIL import Image

RED, GREEN, BLUE, WHITE, BLACK = (255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 255), (0, 0, 0)


def quarters(size=(64, 32)):
    image = Image.new("RGB", (2, 2))
    image.putdata([RED, GREEN, BLUE, WHITE])
    return image.resize(size, Image.Resampling.NEAREST)


def encoded(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def assert_quarters(image, colours=(RED, GREEN, BLUE, WHITE), tolerance=12):
    seen = [image.getpixel((image.width * x // 4, image.height * y // 4)) for y in (1, 3) for x in (1, 3)]
    assert seen == [pytest.approx(colour, abs=tolerance) for colour in colours]


def assert_shows_quarters(picture):
    assert_quarters(Image.open(io.BytesIO(picture.data)).convert("RGB"))
