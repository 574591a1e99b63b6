"""A short cut for small, plain PNG files, where parsing in Python costs more than decoding."""

import struct
import zlib

from PIL import Image

SIGNATURE = b"\x89PNG\r\n\x1a\n"

_START = SIGNATURE + b"\0\0\0\rIHDR"
_END = b"\0\0\0\0IEND\xaeB`\x82"
_HEADER = struct.Struct(">II5sI")
_CHUNK = struct.Struct(">I4s")
# 8 bits, not interlaced.
_MODES = {b"\x08\x02\0\0\0": "RGB", b"\x08\0\0\0\0": "L"}
# Chunks that cannot change the pixels, as Pillow reads them. Text can hold an EXIF rotation.
_HARMLESS = {b"gAMA", b"cHRM", b"sRGB", b"pHYs", b"tIME", b"bKGD"}
_MAX_PIXELS = 2**20


def decode_plain_png(data: bytes) -> Image.Image | None:
    """Decode an intact, opaque 8-bit PNG. Anything else gives None, and is left to the general reader."""
    if not (data.startswith(_START) and data.endswith(_END) and len(data) > 45):
        return None
    width, height, kind, checksum = _HEADER.unpack_from(data, 16)
    if kind not in _MODES or not 0 < width * height <= _MAX_PIXELS or checksum != zlib.crc32(data[12:29]):
        return None
    stream, start, last = b"", 33, len(data) - len(_END)
    while start < last:
        length, name = _CHUNK.unpack_from(data, start)
        if name == b"IDAT":
            stream += data[start + 8 : start + 8 + length]
        elif name not in _HARMLESS:
            return None
        start += length + 12
    if start != last:
        return None
    mode = _MODES[kind]
    try:
        return Image.frombytes(mode, (width, height), stream, "zip", mode)
    except ValueError:
        return None
