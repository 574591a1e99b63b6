"""One image, from a file, bytes, Pillow or an array, to upright RGB pixels of one size."""

import io
import os
import stat
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias, TypeVar

import numpy as np
from PIL import Image

from hypermix_fast.common.arrays import as_array
from hypermix_fast.common.errors import InputError
from hypermix_fast.data.images import formats
from hypermix_fast.data.images.depth import array_to_uint8, load_eight_bits
from hypermix_fast.data.images.orientation import pending_rotation
from hypermix_fast.data.images.pixels import Pixels, channels_last, has_image_shape, is_array
from hypermix_fast.data.images.resizing import Resize, as_resize, to_square

# A path, bytes, an open file, a Pillow image, an array or a tensor. Naming the last would import torch.
ImageSource: TypeAlias = Any

_BIG_JPEG = 1_000_000

Result = TypeVar("Result")


def read_image(source: ImageSource, size: int | Resize) -> Pixels:
    """Read one image as uint8 [size, size, 3].

    Args:
        source: A path, the bytes of an image file, a file opened in binary mode, a Pillow image, or an array
            or tensor. Arrays are [H, W], [H, W, C] or [C, H, W], of uint8, uint16, bool or floats in 0..1.
        size: The side of the result in pixels, or a model's `Resize`.
    """
    resize = as_resize(size)
    try:
        return read_pixels(source, resize)
    except InputError as error:
        raise InputError(f"cannot read {describe(source, 'the image')}: {error}") from error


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
    """The name of the file that an image comes from, if it has one."""
    name = source if is_path(source) else getattr(source, "filename", None) or getattr(source, "name", None)
    return str(name) if is_path(name) and name else otherwise


def encoded_bytes(source: Any) -> bytes:
    """All the bytes of an encoded image. As in Pillow, an open file is read from its start."""
    if not hasattr(source, "read"):
        return bytes(source)
    try:
        if hasattr(source, "seekable") and source.seekable():
            source.seek(0)
        data = None if isinstance(source, io.TextIOBase) else source.read()
    except (OSError, ValueError) as error:
        raise InputError(f"the file object cannot be read ({error})") from error
    if not isinstance(data, bytes):
        raise InputError('the file object does not give bytes: open it with mode "rb"')
    return data


def snapshot(source: ImageSource) -> ImageSource:
    """The image as it is now, safe from a caller that refills its buffer or closes its file."""
    if is_array(source):
        return as_array(source).copy()
    if isinstance(source, Image.Image):
        # One that was opened from a file is no buffer, and a copy would lose the tags that give its depth.
        return source if source.format else source.copy()
    return encoded_bytes(source) if is_encoded(source) else source


def read_pixels(source: ImageSource, resize: Resize) -> Pixels:
    """The pixels of `read_image`. An error gives only the reason, and the caller names the source."""
    try:
        if is_path(source) or is_encoded(source):
            return _with_opened(source, partial(_decode, resize=resize))
        image = _in_memory(source)
        return _to_pixels(image, resize, image.size)
    except InputError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        limits = f"{formats.MAX_PIXELS:,} pixels ({formats.MAX_JPEG_PIXELS:,} for JPEG)"
        raise InputError(f"it is past the limit of {limits}, or past Pillow's own") from error
    except MemoryError as error:
        raise InputError("there is not enough memory to decode it") from error
    except Exception as error:  # Decoders raise many kinds of error on damaged files.
        raise InputError(getattr(error, "strerror", None) or f"it is damaged ({error})") from error


def shorter_side(source: ImageSource) -> int | None:
    """Look at the header alone. An image that cannot be opened gives None, and is named when it is read."""
    try:
        if not (is_path(source) or is_encoded(source)):
            return min(_in_memory(source).size)
        return _with_opened(source, lambda image: min(image.size))
    except Exception:
        return None


def _with_opened(source: ImageSource, use: Callable[[Image.Image], Result]) -> Result:
    with _open_stream(source) as stream:
        try:
            return use(formats.open_image(stream, describe(source, "")))
        except ValueError as error:
            # Oversized PNG metadata can come before the pixels or after them, so `use` may meet it too.
            if "MAX_TEXT" not in str(error):
                raise
        stream.seek(0)
        return use(formats.open_image(formats.shorten_png_metadata(stream.read())))


def _open_stream(source: ImageSource) -> BinaryIO:
    if not is_path(source):
        if not (data := encoded_bytes(source)):
            raise InputError("it holds no bytes")
        return io.BytesIO(data)
    path = Path(source)
    try:
        status = path.stat()
    except FileNotFoundError:
        if path.is_symlink():
            raise InputError(f"it is a broken link to {path.readlink()}") from None
        raise
    if not stat.S_ISREG(status.st_mode):
        raise InputError("it is not a file")
    if not status.st_size:
        raise InputError("the file is empty")
    return path.open("rb")


def _decode(image: Image.Image, resize: Resize) -> Pixels:
    width, height = image.size
    # The margin leaves the last step to the bicubic filter. Formats other than JPEG ignore the request.
    reduced = image.draft(None, (resize.size * 3 // 2,) * 2) if width * height > _BIG_JPEG else None
    if reduced and reduced[1][2:] != image.size:
        # The last row or column is only partly picture. Left in, it would shift the rest.
        resampled = image.resize(image.size, Image.Resampling.BICUBIC, reduced[1])
        resampled.format, image = image.format, resampled  # It still counts as straight from its file.
    return _to_pixels(image, resize, (width, height))


def _in_memory(source: ImageSource) -> Image.Image:
    if isinstance(source, Image.Image):
        return formats.within(source, formats.MAX_JPEG_PIXELS)
    if not is_array(source):
        raise InputError(
            "expected a path, bytes, an open file, a Pillow image, an array or a tensor, "
            f"not {type(source).__name__}"
        )
    pixels = array_to_uint8(channels_last(as_array(source)[None])[0])
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _to_pixels(original: Image.Image, resize: Resize, full_size: tuple[int, int]) -> Pixels:
    image = load_eight_bits(original)
    if image.has_transparency_data:
        image = image.convert("RGBA")
        white = Image.new("RGB", image.size, "white")
        white.paste(image, mask=image)
        image = white
    elif image.mode not in ("RGB", "L"):
        image = image.convert("RGB")
    if (rotation := pending_rotation(original)) is not None:
        image = image.transpose(rotation)
    image = to_square(image, resize, full_size)
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))
