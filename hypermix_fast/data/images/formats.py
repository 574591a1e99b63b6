"""Which files are images, and opening one by its content."""

import io
import re
import struct
import zlib
from pathlib import PurePath
from typing import Any, BinaryIO

from PIL import Image, UnidentifiedImageError

from hypermix_fast.common.errors import InputError

MAX_PIXELS = 80_000_000
# JPEGs decode at reduced size, so they can be larger. Pillow's own default limit is just above this.
MAX_JPEG_PIXELS = 175_000_000

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
PNG_CHUNK = struct.Struct(">I4s")

# HEIC is listed even with no plug-in to read it, so that such a photo is reported and not skipped.
IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".webp", ".bmp", ".tif", ".tiff", ".gif"),
    *(".ppm", ".pgm", ".pbm", ".jp2", ".avif", ".heic", ".heif", ".jxl"),
)
# Camera raw, then other pictures that must be converted first.
UNREADABLE_SUFFIXES = (
    *(".dng", ".cr2", ".cr3", ".crw", ".nef", ".nrw", ".arw", ".srf", ".sr2", ".raf", ".orf", ".rw2"),
    *(".rwl", ".pef", ".srw", ".x3f", ".3fr", ".iiq", ".erf", ".kdc", ".dcr", ".mrw", ".mos", ".gpr", ".raw"),
    *(".psd", ".xcf", ".exr", ".tga", ".dcm", ".fits"),
)
# How the files of all those formats start, where they have a signature.
IMAGE_START = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|BM....\0\0\0\0|II[*+U]\0|MM\0[*+]|P[1-6]\s+(#|\d+\s+\d)"
    rb"|....ftyp(avi[fs]|hei[cx]|mif1|crx )|\0\0\0\x0c(jP  |JXL )|\xff\x4f\xff\x51"
    rb"|IIR[OS]|FUJIFILMCCD|8BPS|v/1\x01|.{128}DICM",
    re.DOTALL,
)
START_BYTES = 132

# Pillow would also hand a PostScript file with an image's name to Ghostscript.
_OTHER_FORMATS = ("WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF", "HEIF", "JPEG2000")
_CONVERT = "it is camera raw or another format that cannot be read: export it as JPEG, PNG or TIFF"
_SUBFILE_TYPE, _SUB_IMAGES, _DNG_VERSION = 254, 330, 50706
# What comes before the compressed data in each kind of PNG metadata chunk.
_COMPRESSED = re.compile(rb"(zTXt|iCCP)[^\0]*\0\0|iTXt[^\0]*\0\x01\0[^\0]*\0[^\0]*\0")
_METADATA_BYTES = 2**18


def open_image(stream: BinaryIO, name: str = "") -> Image.Image:
    """Read the header alone. The file's `name` only helps to tell camera raw from TIFF."""
    from PIL import JpegImagePlugin, PngImagePlugin

    start = stream.read(16)
    stream.seek(0)
    # The two common formats need no search, and none of Pillow's other plug-ins imported.
    if start.startswith(b"\xff\xd8\xff"):
        return within(JpegImagePlugin.JpegImageFile(stream), MAX_JPEG_PIXELS)
    if start.startswith(PNG_SIGNATURE):
        return within(PngImagePlugin.PngImageFile(stream), MAX_PIXELS)
    if PurePath(name).suffix.lower() in UNREADABLE_SUFFIXES:
        raise InputError(_CONVERT)
    Image.init()
    try:
        image = Image.open(stream, formats=[known for known in _OTHER_FORMATS if known in Image.OPEN])
    except UnidentifiedImageError as error:
        if start[4:12] in (b"ftypheic", b"ftypheix", b"ftypmif1"):
            raise InputError("HEIC needs a Pillow plug-in (pillow-heif): save it as JPEG") from error
        raise InputError("it is damaged, or is not an image in a known format") from error
    if image.format == "TIFF":
        _check_one_picture(image)
    return within(image, MAX_PIXELS)


def within(image: Image.Image, limit: int) -> Image.Image:
    if 0 in image.size:
        raise InputError("it is empty")
    if image.width * image.height > limit:
        raise InputError(f"at {image.width:,} x {image.height:,} it is past the limit of {limit:,} pixels")
    return image


def shorten_png_metadata(data: bytes) -> BinaryIO:
    """The same PNG, with only the start of each compressed text or profile. Pillow refuses one past 1 MB."""
    parts, position = [PNG_SIGNATURE], len(PNG_SIGNATURE)
    while position + PNG_CHUNK.size <= len(data):
        end = position + PNG_CHUNK.unpack_from(data, position)[0] + 12
        if header := _COMPRESSED.match(data, position + 4, end):
            start = zlib.decompressobj().decompress(data[header.end() : end - 4], _METADATA_BYTES)
            chunk = header[0] + zlib.compress(start)
            parts.append((len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4))
        else:
            parts.append(data[position:end])
        position = end
    return io.BytesIO(b"".join(parts))


def _check_one_picture(tiff: Any) -> None:
    """Pillow would read only the preview of a raw file, and only the first page of a stack."""
    tags, size = tiff.tag_v2, tiff.size
    if _DNG_VERSION in tags or (tags.get(_SUBFILE_TYPE, 0) & 1 and _SUB_IMAGES in tags):
        raise InputError(_CONVERT)
    if tiff.is_animated:
        tiff.seek(1)
        # A smaller second page is a thumbnail, and subfile type 4 is a transparency mask.
        if tiff.width * tiff.height >= size[0] * size[1] and not tiff.tag_v2.get(_SUBFILE_TYPE, 0) & 4:
            raise InputError(
                "it is a TIFF of several pages: save each page as its own file, "
                "or pass Image.open(path) at the page that you want"
            )
        tiff.seek(0)
