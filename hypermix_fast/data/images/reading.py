"""One image, from a file, Pillow or an array, to upright RGB pixels of one size."""

import os
import stat
import struct
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np
from PIL import Image, UnidentifiedImageError

from hypermix_fast.common.arrays import as_array
from hypermix_fast.common.errors import InputError
from hypermix_fast.common.files import StrPath
from hypermix_fast.data.images.pixels import Pixels, channels_last, has_image_shape, is_array, to_uint8
from hypermix_fast.data.images.resizing import Resize, as_resize

# A path, a Pillow image, an array or a tensor. Naming the last would import torch.
ImageSource: TypeAlias = Any

MAX_PIXELS = 80_000_000
# JPEGs decode at reduced size, so they can be larger. Pillow's own default limit is just above this.
MAX_JPEG_PIXELS = 175_000_000

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"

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


def read_image(source: ImageSource, size: int | Resize) -> Pixels:
    """Read a path, a Pillow image, an array or a tensor as uint8 [size, size, 3], by `RESIZE_RULE`.

    Arrays are [H, W], [H, W, C] or [C, H, W], and hold uint8, uint16, bool or floats in 0..1.
    """
    resize = as_resize(size)
    try:
        return read_pixels(source, resize)
    except InputError as error:
        raise InputError(f"cannot read {describe(source, 'the image')}: {error}") from error


def check_size(size: int) -> None:
    Resize(size)


def is_path(source: object) -> bool:
    return isinstance(source, str | os.PathLike)


def is_encoded(source: object) -> bool:
    """Whether this is the content of an image file: bytes, or an open file."""
    return isinstance(source, bytes | bytearray | memoryview) or hasattr(source, "read")


def is_one_image(source: Any) -> bool:
    if is_array(source):
        return has_image_shape(tuple(source.shape))
    return is_path(source) or is_encoded(source) or isinstance(source, Image.Image)


def describe(source: ImageSource, otherwise: str) -> str:
    return str(source if is_path(source) else getattr(source, "filename", "") or otherwise)


def read_pixels(source: ImageSource, resize: Resize) -> Pixels:
    """The pixels of `read_image`. An error gives only the reason, and the caller names the source."""
    try:
        if is_path(source):
            with _open_file(source) as stream:
                return np.array(_decode(stream, resize.size))
        return np.array(_fit(_upright_rgb(_in_memory(source)), resize.size))
    except InputError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        limits = f"{MAX_PIXELS:,} pixels ({MAX_JPEG_PIXELS:,} for JPEG)"
        raise InputError(f"it is past the limit of {limits}, or past Pillow's own") from error
    except MemoryError as error:
        raise InputError("there is not enough memory to decode it") from error
    except Exception as error:  # Decoders raise many kinds of error on damaged files.
        raise InputError(getattr(error, "strerror", None) or f"it is damaged ({error})") from error


def shorter_side(source: ImageSource) -> int | None:
    """Look at the header alone. An unreadable image gives None, and is named when it is read."""
    try:
        if not is_path(source):
            return min(_in_memory(source).size)
        with _open_file(source) as stream:
            return min(_open(stream).size)
    except Exception:
        return None


def _open_file(path: StrPath) -> BinaryIO:
    status = Path(path).stat()
    if not stat.S_ISREG(status.st_mode):
        raise InputError("it is not a file")
    if not status.st_size:
        raise InputError("the file is empty")
    return Path(path).open("rb")


def _open(stream: BinaryIO) -> Image.Image:
    from PIL import JpegImagePlugin, PngImagePlugin

    start = stream.read(16)
    stream.seek(0)
    # The two common formats need no search, and none of Pillow's other plug-ins imported.
    if start.startswith(b"\xff\xd8\xff"):
        return _within(JpegImagePlugin.JpegImageFile(stream), MAX_JPEG_PIXELS)
    if start.startswith(PNG_SIGNATURE):
        return _within(PngImagePlugin.PngImageFile(stream), MAX_PIXELS)
    Image.init()
    try:
        image = Image.open(stream, formats=[name for name in _OTHER_FORMATS if name in Image.OPEN])
    except UnidentifiedImageError as error:
        if start[4:12] in (b"ftypheic", b"ftypheix", b"ftypmif1"):
            raise InputError("HEIC needs a Pillow plug-in (pillow-heif): save it as JPEG") from error
        raise InputError("it is damaged, or is not an image in a known format") from error
    return _within(image, MAX_PIXELS)


def _within(image: Image.Image, limit: int) -> Image.Image:
    if 0 in image.size:
        raise InputError("it is empty")
    if image.width * image.height > limit:
        raise InputError(f"at {image.width:,} x {image.height:,} it is past the limit of {limit:,} pixels")
    return image


def _decode(stream: BinaryIO, size: int) -> Image.Image:
    image = _open(stream)
    width, height = image.size
    # The margin leaves the last step to the bicubic filter. Formats other than JPEG ignore the request.
    reduced = image.draft(None, (size * 3 // 2,) * 2) if width * height > _BIG_JPEG else None
    if reduced and reduced[1][2:] != image.size:
        # The last row or column is only partly picture. Left in, it would shift the rest.
        image = image.resize(image.size, Image.Resampling.BICUBIC, reduced[1])
    return _fit(_upright_rgb(image), size, (min(width, height), max(width, height)))


def _in_memory(source: ImageSource) -> Image.Image:
    if isinstance(source, Image.Image):
        return _within(source, MAX_JPEG_PIXELS)
    if not is_array(source):
        raise InputError(
            f"expected a path, a Pillow image, an array or a tensor, not {type(source).__name__}"
        )
    pixels = to_uint8(channels_last(as_array(source)[None])[0])
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _upright_rgb(image: Image.Image) -> Image.Image:
    """Give an opaque RGB or grey image, the right way up."""
    image.load()  # A TIFF turns itself upright here, and drops its tag.
    try:
        turn = _UPRIGHT.get(image.getexif().get(_ORIENTATION, 1))
    except (SyntaxError, ValueError, struct.error):  # Broken metadata does not spoil the picture.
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
