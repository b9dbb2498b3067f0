import io
import os
import random
import shutil
import struct
import tempfile
import zlib

import pytest
from PIL import Image, ImageCms, ImageDraw

from harness.sandbox.transfer import BadContentError
from sandbox_agent.server.boot import boot
from tests.files.boxes import LocalBox
from tests.files.pictures import BLACK, BLUE, GREEN, RED, WHITE, assert_quarters, encoded, quarters


@pytest.fixture(scope="module")
async def viewer():
    """One agent for the module, so that its decoder stays warm."""
    folder = tempfile.mkdtemp(prefix="farhand-test-")
    async with boot(workdir=folder) as (manager, _):
        yield LocalBox(manager)
    shutil.rmtree(folder)


async def view(viewer, data, name="picture.png", **limits):
    await viewer.write_file(name, data)
    picture = await viewer.view_image(name, **limits)
    image = Image.open(io.BytesIO(picture.data))
    assert (Image.MIME[image.format], image.size) == (picture.media_type, (picture.width, picture.height))
    return picture, image.convert("RGB")


@pytest.mark.parametrize(
    ("kind", "options"), [("PNG", {}), ("JPEG", {}), ("JPEG", {"progressive": True}), ("GIF", {}),
                          ("WEBP", {}), ("WEBP", {"lossless": True}), ("WEBP", {"xmp": b"<x/>"})]
)  # fmt: skip
async def test_picture_that_fits_is_passed_on_with_its_true_type(viewer, kind, options):
    data = encoded(quarters(), kind, **options)
    picture, image = await view(viewer, data)
    assert (picture.data, picture.media_type, picture.first_frame) == (data, f"image/{kind.lower()}", False)
    assert_quarters(image)


@pytest.mark.parametrize(
    "kind", ["BMP", "TIFF", "AVIF", "JPEG2000", "ICO", "PPM", "TGA", "QOI", "PCX", "DDS", "SGI", "ICNS"]
)
async def test_other_formats_are_converted(viewer, kind):
    assert_quarters((await view(viewer, encoded(quarters((64, 64)), kind), "no_extension"))[1])


@pytest.mark.parametrize(
    ("kind", "mode"), [("JPEG", "CMYK"), ("TIFF", "CMYK"), ("TIFF", "LAB"), ("TIFF", "YCbCr"), ("BMP", "P")]
)
async def test_colour_modes_look_right(viewer, kind, mode):
    assert_quarters((await view(viewer, encoded(quarters().convert(mode), kind)))[1], tolerance=25)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF"])
@pytest.mark.parametrize(
    ("orientation", "stored"),
    [(2, "FLIP_LEFT_RIGHT"), (3, "ROTATE_180"), (5, "TRANSPOSE"), (6, "ROTATE_90"), (8, "ROTATE_270")],
)
async def test_exif_rotation_is_applied_once(viewer, kind, orientation, stored):
    exif = Image.Exif()
    exif[0x112] = orientation
    data = encoded(quarters((128, 64)).transpose(Image.Transpose[stored]), kind, exif=exif)
    picture, image = await view(viewer, data, max_side=64)
    assert (image.size, picture.source_width, picture.source_height) == ((64, 32), 128, 64)
    assert not Image.open(io.BytesIO(picture.data)).getexif()
    assert_quarters(image)


@pytest.mark.parametrize(
    ("kind", "mode", "top"),
    [("PNG", "I;16", 65535), ("TIFF", "I;16B", 65535), ("PPM", "I;16", 65535), ("TIFF", "I", 10**6),
     ("TIFF", "F", 1.0)],
)  # fmt: skip
async def test_deep_grey_is_scaled_not_clipped(viewer, kind, mode, top):
    deep = Image.new(mode, (2, 2))
    for place, share in zip([(0, 0), (1, 0), (0, 1), (1, 1)], (0, 0.25, 0.5, 1), strict=True):
        deep.putpixel(place, type(top)(top * share))
    _, image = await view(viewer, encoded(deep, kind))
    assert_quarters(image, [(grey,) * 3 for grey in (0, 64, 128, 255)], tolerance=1)


@pytest.mark.parametrize(("kind", "mode"), [("PNG", "RGBA"), ("PNG", "LA"), ("GIF", "RGBA"), ("PNG", "P")])
@pytest.mark.parametrize(("ink", "paper"), [(BLACK, WHITE), (WHITE, (48, 48, 48))])
async def test_lines_on_transparency_stay_visible(viewer, kind, mode, ink, paper):
    drawing = Image.new("RGBA", (20, 20), (*ink, 0))
    ImageDraw.Draw(drawing).line((0, 10, 20, 10), ink)
    _, image = await view(viewer, encoded(drawing.convert(mode), kind))
    assert (image.getpixel((5, 10)), image.getpixel((5, 5))) == (ink, paper)


async def test_colour_profile_is_applied(viewer):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"????").replace(b"gXYZ", b"rXYZ").replace(b"????", b"gXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sGRB".encode("utf-16-be"))
    _, image = await view(viewer, encoded(quarters(), "PNG", icc_profile=swapped))
    assert_quarters(image, (GREEN, RED, BLUE, WHITE))
    assert_quarters((await view(viewer, encoded(quarters(), "PNG", icc_profile=b"damaged")))[1])


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "TIFF"])
async def test_animation_gives_its_first_frame_and_says_so(viewer, kind):
    data = encoded(quarters(), kind, save_all=True, append_images=[Image.new("RGB", (64, 32))])
    picture, image = await view(viewer, data)
    assert picture.first_frame
    assert not getattr(Image.open(io.BytesIO(picture.data)), "is_animated", False)
    assert_quarters(image)


@pytest.mark.parametrize(
    ("kind", "size", "shown"), [("PNG", (9000, 60), (2000, 13)), ("JPEG", (4032, 3024), (2000, 1500))]
)
async def test_large_picture_is_scaled_and_says_so(viewer, kind, size, shown):
    picture, image = await view(viewer, encoded(quarters(size), kind))
    assert (image.size, (picture.source_width, picture.source_height)) == (shown, size)
    assert_quarters(image)


@pytest.mark.parametrize(("side", "limit"), [(1500, 3_750_000), (500, 20_000)])
async def test_noise_is_brought_within_the_byte_limit(viewer, side, limit):
    noise = Image.frombytes("RGB", (side, side), random.Random(0).randbytes(side * side * 3))
    picture, image = await view(viewer, encoded(noise, "BMP"), max_bytes=limit)
    assert len(picture.data) <= limit
    assert image.resize((1, 1), Image.Resampling.BOX).getpixel((0, 0)) == pytest.approx((127,) * 3, abs=4)


async def test_png_that_lost_only_its_ending_is_encoded_afresh(viewer):
    picture, image = await view(viewer, encoded(quarters(), "PNG")[:-12])
    assert picture.data.endswith(b"IEND\xaeB`\x82")
    assert_quarters(image)


def png_claiming(width, height):
    data = encoded(Image.new("1", (1, 1)), "PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + zlib.crc32(header).to_bytes(4) + data[33:]


def half(kind):
    data = encoded(Image.effect_noise((200, 200), 60), kind)
    return data[: len(data) // 2]


REFUSALS = {
    "is empty": b"",
    "HTML page": b"\xef\xbb\xbf\n<!DOCTYPE html><html><svg/></html>",
    "SVG drawing": b'<?xml version="1.0"?>\n<svg xmlns="http://www.w3.org/2000/svg"/>',
    "incomplete PNG": half("PNG"),
    "incomplete JPEG": half("JPEG"),
    "incomplete WebP": half("WEBP"),
    "500 megapixels": png_claiming(25_000, 20_000),
    "PDF document": b"%PDF-1.7\n",
    "PostScript": b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n",
    "HEIC picture": b"\0\0\0\x18ftypheic\0\0\0\0mif1heic",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
    "is text": b"P1 is a priority, not a bitmap\n",
    "no known picture format": b"\x01\x02\x03" * 50,
}


@pytest.mark.parametrize("what", REFUSALS)
async def test_refusal_says_what_the_file_is(viewer, what):
    with pytest.raises(BadContentError, match=what):
        await view(viewer, REFUSALS[what])
    assert_quarters((await view(viewer, encoded(quarters(), "PNG")))[1])


async def test_what_is_no_file_is_a_file_error(viewer, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="named pipe"):
        await viewer.view_image(tmp_path / "pipe")
    with pytest.raises(IsADirectoryError):
        await viewer.view_image(tmp_path)
    with pytest.raises(FileNotFoundError):
        await viewer.view_image("absent.png")
