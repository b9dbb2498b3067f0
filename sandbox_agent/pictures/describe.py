"""Names the type of a file that cannot be shown as a picture, for the error message."""

import re

_SIGNATURES = (
    (rb"version https://git-lfs", "a Git LFS pointer, not the picture itself; `git lfs pull` fetches that"),
    (rb"%PDF-", "a PDF document, not a picture; render a page to PNG first"),
    (rb"%!PS|\xc5\xd0\xd3\xc6", "a PostScript document, not a picture; render it to PNG first"),
    (rb"....ftyp(hei[cxms]|hev[cx]|mif1)", "a HEIC picture, which cannot be decoded; convert it to JPEG"),
    (rb"\xff\x0a|....JXL ", "a JPEG XL picture, which cannot be decoded; convert it to PNG"),
    (rb"\x76\x2f\x31\x01", "an OpenEXR picture, which cannot be decoded; convert it to PNG"),
    (rb"....ftypavi[fs]", "a damaged or incomplete AVIF picture"),
    (rb"....ftyp|\x1a\x45\xdf\xa3|RIFF....AVI ", "a video, not a picture; extract a frame first"),
    (rb"\x89PNG", "a damaged or incomplete PNG picture"),
    (rb"\xff\xd8\xff", "a damaged or incomplete JPEG picture"),
    (rb"GIF8[79]a", "a damaged or incomplete GIF picture"),
    (rb"RIFF....WEBP", "a damaged or incomplete WebP picture"),
    (rb"II\*\0|MM\0\*", "a damaged TIFF picture, or one of a kind that cannot be decoded"),
    (rb"PK\x03\x04", "a ZIP archive or an office document, not a picture"),
    (rb"\x1f\x8b", "gzip-compressed data, not a picture"),
    (rb"\x7fELF", "a compiled program or library, not a picture"),
    (rb"(?i).*<(!doctype html|html|head|body)\b", "an HTML page, not a picture"),
    (rb"(?i).*<svg\b", "an SVG drawing, which is text; read it, or render it to PNG first"),
    (rb"(data:image/[\w+]+;base64,|iVBORw0KGgo|/9j/)", "a picture in base64 text; decode it first"),
    (rb"[^\x00-\x08\x0e-\x1a]+\Z", "text, not a picture"),
)


def describe(start: bytes) -> str:
    """Completes "The file is ...", from its first few thousand bytes."""
    if not start:
        return "empty"
    for pattern, description in _SIGNATURES:
        if re.match(pattern, start, re.DOTALL):
            return description
    return f"binary data in no known picture format (it starts with {start[:8].hex(' ')})"
