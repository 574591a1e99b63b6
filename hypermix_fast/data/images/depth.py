"""Images of more than 8 bits, scaled to 8.

The scale comes from the type and the tags of an image. Stretching each image to its own brightest pixel
would give the images of one set different scales, so an image whose scale cannot be told is refused.
"""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hypermix_fast.common.errors import InputError
from hypermix_fast.data.images.pixels import Pixels, to_uint8

_BITS_PER_SAMPLE, _PHOTOMETRIC, _MAX_SAMPLE_VALUE = 258, 262, 281
_WHITE_IS_ZERO = 0
_WHITES = {2**bits - 1 for bits in range(8, 16)}
_TWELVE_BITS = 2**12


def array_to_uint8(values: NDArray[Any]) -> Pixels:
    """Scale one image [H, W, C]."""
    if values.dtype.kind == "u" and values.dtype.itemsize == 2:
        colours = values[..., :3]
        top = int(colours.max())
        # Data that was scaled up from 8 bits holds only multiples of 257, and is truly that dark.
        if 0 < top < _TWELVE_BITS and (colours % 257).any():
            raise _too_dark()
    return to_uint8(values)


def load_eight_bits(image: Image.Image) -> Image.Image:
    """Decode an image, and give it with 8 bits a channel."""
    # Pillow keeps the high byte of 16-bit colour. Only the decoder's settings, which loading clears, show it.
    high_bytes = image.mode in ("RGB", "RGBA") and re.search(";16[BLN]", str(getattr(image, "tile", "")[:1]))
    image.load()
    if high_bytes and np.asarray(image)[..., :3].max() < _TWELVE_BITS >> 8:
        raise _too_dark()
    if not image.mode.startswith(("I", "F")):
        return image
    values, tags = np.asarray(image), getattr(image, "tag_v2", {})
    pixels = _grey_to_uint8(values, image.format, tags)
    if values.dtype.kind == "u" and tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO:
        pixels = ~pixels  # Pillow does this only up to 8 bits.
    if "transparency" in image.info:
        pixels[values == image.info["transparency"]] = 255
    return Image.fromarray(pixels)


def _grey_to_uint8(values: NDArray[Any], file_format: str | None, tags: Any) -> Pixels:
    low, top = values.min(), values.max()
    if values.dtype.kind == "f":
        # Pillow's convert("F") gives the whole numbers of 0..255.
        whole = low >= 0 and 1 < top <= 255 and not (values % 1).any()
        return values.astype(np.uint8) if whole else to_uint8(values)
    if low < 0 or top >= 2**16:
        raise InputError(f"its values span {low:,}..{top:,}, so their scale is unknown: convert it to 8 bits")
    bits = tags.get(_BITS_PER_SAMPLE, (8 * values.itemsize,))[0]
    if file_format == "PPM":  # Its header gives the white level, and Pillow has scaled that to 16 bits.
        return to_uint8(values.astype(np.uint16))
    if bits == 32 and top <= 255:  # As Pillow's convert("I") gives.
        return values.astype(np.uint8)
    for white in (2**bits - 1, *tags.get(_MAX_SAMPLE_VALUE, ())):
        if white in _WHITES and top <= white:
            return to_uint8(values / white)
    return array_to_uint8(values.astype(np.uint16)[..., None])[..., 0]


def _too_dark() -> InputError:
    return InputError(
        f"its 16-bit values are all below {_TWELVE_BITS:,}, so it is either nearly black or holds data of 8 "
        "to 12 bits. Convert all the images to 8 bits with one scale, such as values // 16 for 12-bit data"
    )
