"""A fast path for thousands of tiny PNG files, where Pillow's work per file costs more than the pixels.

Each file is only inflated. Their rows are then stacked into one tall image, which Pillow unfilters in one
call. Any file that is not plain, intact and already the right size is left to the general reader.
"""

import os
import struct
import zlib
from collections.abc import Sequence

import numpy as np
from PIL import Image

from hypermix_fast.data.images.formats import PNG_CHUNK, PNG_SIGNATURE
from hypermix_fast.data.images.pixels import Pixels
from hypermix_fast.data.images.reading import ImageSource, is_path

_MAX_SIZE = 128
_END = b"\0\0\0\0IEND\xaeB`\x82"
# Chunks that cannot change the pixels, as Pillow reads them. Text can hold an EXIF rotation.
_HARMLESS = {b"gAMA", b"cHRM", b"sRGB", b"pHYs", b"tIME", b"bKGD"}
_READ = os.O_RDONLY | getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)


def read_plain_pngs(sources: Sequence[ImageSource], pixels: Pixels) -> list[int]:
    """Fill the rows of pixels [n, size, size, 3] whose source is an 8-bit RGB PNG, and list the others."""
    size = pixels.shape[1]
    header = b"IHDR" + struct.pack(">II5B", size, size, 8, 2, 0, 0, 0)
    start = PNG_SIGNATURE + b"\0\0\0\r" + header + zlib.crc32(header).to_bytes(4)
    # PNG filters treat the line above the first as zeros, so each image gets such a line above it.
    blank = bytes(1 + 3 * size)
    lines, done, others = [], [], []
    for row, source in enumerate(sources):
        plain = size <= _MAX_SIZE and is_path(source) and os.fspath(source).endswith((".png", ".PNG"))
        if plain and (filtered := _inflate(source, start, size * len(blank))):
            lines += [blank, filtered]
            done.append(row)
        else:
            others.append(row)
    if done:
        stored = zlib.compress(b"".join(lines), level=0)
        try:
            tall = Image.frombytes("RGB", (size, len(done) * (size + 1)), stored, "zip", "RGB")
        except ValueError:
            return list(range(len(sources)))
        pixels[done] = np.frombuffer(tall.tobytes(), np.uint8).reshape(-1, size + 1, size, 3)[:, 1:]
    return others


def _inflate(path: str, start: bytes, length: int) -> bytes | None:
    """The file's `length` bytes of filtered lines, with their checksum verified."""
    try:
        descriptor = os.open(path, _READ)  # A file object would cost several system calls more.
        try:
            data = os.read(descriptor, length + 1024)
        finally:
            os.close(descriptor)
    except (OSError, ValueError):
        return None
    if not (data.startswith(start) and data.endswith(_END)):
        return None
    stream, position, last = b"", len(start), len(data) - len(_END)
    while position < last:
        count, name = PNG_CHUNK.unpack_from(data, position)
        if name == b"IDAT":
            stream += data[position + 8 : position + 8 + count]
        elif name not in _HARMLESS:
            return None
        position += count + 12
    inflater = zlib.decompressobj()
    try:
        lines = inflater.decompress(stream, length + 1)
    except zlib.error:
        return None
    return lines if position == last and inflater.eof and len(lines) == length else None
