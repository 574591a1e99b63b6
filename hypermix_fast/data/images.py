"""One image, from a file, Pillow or an array, to upright RGB pixels of one size."""

import io
import os
import stat
from typing import Any, BinaryIO, TypeAlias

import numpy as np
from PIL import Image

from hypermix_fast.data.arrays import Pixels, as_numpy, channels_last, is_array, to_uint8
from hypermix_fast.data.png import SIGNATURE, decode_plain_png
from hypermix_fast.errors import InputError, check_range

# A path, a Pillow image, an array or a tensor. Naming the last would import torch.
ImageSource: TypeAlias = Any

RESIZE_RULE = "shorter side to size, antialiased bicubic, centre crop"
MAX_SIZE = 4096
MAX_PIXELS = 80_000_000
# JPEGs decode at reduced size, so they can be larger: phones save up to 200 megapixels.
MAX_JPEG_PIXELS = 250_000_000

_SMALL_FILE = 2**16
_BIG_JPEG = 1_000_000
# Pillow would also hand a PostScript file with an image's name to Ghostscript.
_OTHER_FORMATS = ("WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF", "HEIF", "JPEG2000")
_ORIENTATION = 0x0112
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def read_image(source: ImageSource, size: int) -> Pixels:
    """Read a path, a Pillow image, an array or a tensor as uint8 [size, size, 3], by `RESIZE_RULE`.

    Arrays are [H, W], [H, W, C] or [C, H, W], and hold uint8, uint16, bool or floats in 0..1.
    """
    check_size(size)
    try:
        return np.frombuffer(bytearray(rgb_bytes(source, size)), np.uint8).reshape(size, size, 3)
    except InputError as error:
        raise InputError(f"cannot read {describe(source, 'the image')}: {error}") from error


def check_size(size: int) -> None:
    check_range("the image size", size, 1, MAX_SIZE)


def is_path(source: object) -> bool:
    return isinstance(source, str | os.PathLike)


def describe(source: ImageSource, otherwise: str) -> str:
    return str(source if is_path(source) else getattr(source, "filename", "") or otherwise)


def rgb_bytes(source: ImageSource, size: int) -> bytes:
    """The pixels of `read_image`. An error gives only the reason, and the caller names the source."""
    try:
        if is_path(source):
            return _read_file(source, size).tobytes()
        return _fit(_upright_rgb(_in_memory(source)), size).tobytes()
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise InputError(f"it is past the limit of {MAX_PIXELS:,} pixels") from error
    except MemoryError as error:
        raise InputError("there is not enough memory to decode it") from error
    except Exception as error:  # Decoders raise many kinds of error on damaged files.
        raise InputError(getattr(error, "strerror", None) or f"it is damaged ({error})") from error


def shorter_side(source: ImageSource) -> int | None:
    """Look at the header alone. An unreadable image gives None, and is named when it is read."""
    try:
        if not is_path(source):
            return min(_in_memory(source).size)
        _file_size(source)
        with open(source, "rb") as stream:  # noqa: PTH123
            return min(_open(stream).size)
    except Exception:
        return None


def _file_size(path: str) -> int:
    status = os.stat(path)  # noqa: PTH116
    if not stat.S_ISREG(status.st_mode):
        raise InputError("it is not a file")
    if not status.st_size:
        raise InputError("the file is empty")
    return status.st_size


def _read_file(path: str, size: int) -> Image.Image:
    length = _file_size(path)
    if length > _SMALL_FILE:
        with open(path, "rb") as stream:  # noqa: PTH123
            return _decode(stream, size)
    # Tens of thousands of tiny files are common, and a file object costs several system calls more.
    descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
    try:
        data = os.read(descriptor, length)
    finally:
        os.close(descriptor)
    image = decode_plain_png(data)
    return _decode(io.BytesIO(data), size) if image is None else _fit(image, size)


def _open(stream: BinaryIO) -> Image.Image:
    from PIL import JpegImagePlugin, PngImagePlugin

    start = stream.read(16)
    stream.seek(0)
    # Opening the two common formats directly keeps Pillow's own, global, pixel limit out of the way.
    if start.startswith(b"\xff\xd8\xff"):
        return _within(JpegImagePlugin.JpegImageFile(stream), MAX_JPEG_PIXELS)
    if start.startswith(SIGNATURE):
        return _within(PngImagePlugin.PngImageFile(stream), MAX_PIXELS)
    Image.init()
    try:
        image = Image.open(stream, formats=[name for name in _OTHER_FORMATS if name in Image.OPEN])
    except Image.UnidentifiedImageError as error:
        if start[4:12] in (b"ftypheic", b"ftypheix", b"ftypmif1"):
            raise InputError("HEIC needs a Pillow plug-in (pillow-heif): save it as JPEG") from error
        raise InputError("it is damaged, or is not an image in a known format") from error
    return _within(image, MAX_PIXELS)


def _within(image: Image.Image, limit: int) -> Image.Image:
    if image.width * image.height > limit:
        raise InputError(f"at {image.width:,} x {image.height:,} it is past the limit of {limit:,} pixels")
    return image


def _decode(stream: BinaryIO, size: int) -> Image.Image:
    image = _open(stream)
    width, height = image.size
    if width * height > _BIG_JPEG:
        # The margin leaves the last step to the bicubic filter. Other formats ignore the request.
        image.draft(None, (size * 3 // 2, size * 3 // 2))
    return _fit(_upright_rgb(image), size, (min(width, height), max(width, height)))


def _in_memory(source: ImageSource) -> Image.Image:
    if isinstance(source, Image.Image):
        return _within(source, MAX_JPEG_PIXELS)
    if not is_array(source):
        raise InputError(
            f"expected a path, a Pillow image, an array or a tensor, not {type(source).__name__}"
        )
    pixels = to_uint8(channels_last(as_numpy(source)[None])[0])
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _upright_rgb(image: Image.Image) -> Image.Image:
    """Give an opaque RGB or grey image, the right way up."""
    image.load()  # A TIFF turns itself upright here, and drops its tag.
    try:
        turn = _UPRIGHT.get(image.getexif().get(_ORIENTATION, 1))
    except (SyntaxError, ValueError):  # Broken metadata does not spoil the picture.
        turn = None
    if image.mode.startswith(("I", "F")):
        image = _eight_bits(image)
    if image.has_transparency_data:
        image = image.convert("RGBA")
        white = Image.new("RGB", image.size, "white")
        white.paste(image, mask=image)
        image = white
    elif image.mode not in ("RGB", "L"):
        image = image.convert("RGB")
    return image if turn is None else image.transpose(turn)


def _eight_bits(image: Image.Image) -> Image.Image:
    values = np.asarray(image)
    if image.mode == "I" and values.min() >= 0 and values.max() < 2**16:
        values = values.astype(np.uint16)
    pixels = to_uint8(values)
    if "transparency" in image.info:
        pixels[values == image.info["transparency"]] = 255
    return Image.fromarray(pixels)


def _fit(image: Image.Image, size: int, sides: tuple[int, int] | None = None) -> Image.Image:
    """Resize and crop in one step. `sides` are the short and long side before any reduced decoding."""
    width, height = image.size
    if width != size or height != size:
        short, long = sides or (min(width, height), max(width, height))
        # Whole pixels, rounded as torchvision's Resize and CenterCrop round them.
        resized = size * long // short
        offset = round((resized - size) / 2)
        start, stop = (edge * max(width, height) / resized for edge in (offset, offset + size))
        box = (start, 0, stop, height) if width > height else (0, start, width, stop)
        image = image.resize((size, size), Image.Resampling.BICUBIC, box)
    return image if image.mode == "RGB" else image.convert("RGB")
