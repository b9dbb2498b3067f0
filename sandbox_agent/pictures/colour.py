"""Brings any mode of picture to opaque 8-bit sRGB or grey, as a viewer would show it."""

import io
import math
from typing import cast

from PIL import Image, ImageCms, ImageStat

_PROFILE_MODES = {"RGB ": "RGB", "CMYK": "CMYK", "GRAY": "L"}
_NEARLY_WHITE = 235
_DARK = (48, 48, 48)


def foreign_profile(image: Image.Image) -> ImageCms.ImageCmsProfile | None:
    """The picture's colour profile, unless it is sRGB, absent or unreadable."""
    if not (data := image.info.get("icc_profile")):
        return None
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(data))
        return None if "sRGB" in (profile.profile.profile_description or "") else profile
    except (OSError, TypeError, ValueError):
        return None


def is_opaque(image: Image.Image) -> bool:
    """Whether no pixel is at all transparent."""
    if not image.has_transparency_data:
        return True
    with_alpha = image if image.mode in ("RGBA", "LA") else image.convert("RGBA")
    return with_alpha.getchannel("A").getextrema()[0] == 255


def flatten(image: Image.Image) -> Image.Image:
    """Return the picture with no transparency, as L, RGB or CMYK, which all scale smoothly."""
    if image.mode[0] in "IF":
        return _eight_bit_grey(image)
    if image.has_transparency_data:
        return _on_background(image if image.mode == "RGBA" else image.convert("RGBA"))
    if image.mode in ("L", "RGB", "CMYK"):
        return image
    return image.convert("L" if image.mode == "1" else "RGB")


def to_srgb(image: Image.Image, profile: ImageCms.ImageCmsProfile | None) -> Image.Image:
    """Convert a flattened picture from its colour profile, or from CMYK, to sRGB."""
    if profile and _PROFILE_MODES.get(profile.profile.xcolor_space) == image.mode:
        try:
            srgb = ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(image, profile, srgb, outputMode="RGB") or image
        except ImageCms.PyCMSError:
            pass  # Viewers ignore a profile that they cannot apply.
    return image.convert("RGB") if image.mode == "CMYK" else image


def _eight_bit_grey(image: Image.Image) -> Image.Image:
    # Pillow's own conversion clips at 255 instead of scaling.
    numbers = image if image.mode == "F" else image.convert("I").convert("F")
    low, high = cast(tuple[float, float], numbers.getextrema())
    if image.mode.startswith("I;16") or (image.format == "PPM" and image.mode == "I"):
        low, high = 0, 65535
    elif (low >= 0 and high <= 1) or not math.isfinite(high - low):
        low, high = 0, 1
    elif low == high:
        low, high = 0, 255
    scale = 255 / (high - low)
    return numbers.point(lambda value: value * scale + (0.5 - low * scale)).convert("L")


def _on_background(image: Image.Image) -> Image.Image:
    """White, unless the drawing is itself white and would vanish."""
    alpha = image.getchannel("A")
    least, most = alpha.getextrema()
    if least == 255:
        return image.convert("RGB")
    vanishes = most != 0 and ImageStat.Stat(image.convert("L"), alpha).extrema[0][0] >= _NEARLY_WHITE
    background = Image.new("RGB", image.size, _DARK if vanishes else "white")
    background.paste(image, mask=alpha)
    return background
