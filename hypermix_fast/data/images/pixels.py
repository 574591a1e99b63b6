"""Arrays and tensors as uint8 pixels, whatever their channel order and number type."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hypermix_fast.common.errors import InputError

Pixels = NDArray[np.uint8]

_CHANNELS = (1, 3, 4)
_ROUNDING = 1e-3


def is_array(value: object) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype")


def channels_last(images: NDArray[Any]) -> NDArray[Any]:
    """View [n, H, W], [n, H, W, C] or [n, C, H, W] as [n, H, W, C]."""
    shape = images.shape[1:]
    if 0 in shape:
        raise InputError(f"an image of shape {shape} is empty")
    if len(shape) == 2:
        return images[..., None]
    if len(shape) != 3 or not (shape[0] in _CHANNELS or shape[2] in _CHANNELS):
        raise InputError(
            f"an image must be [H, W], [H, W, C] or [C, H, W] with 1, 3 or 4 channels, not {shape}"
        )
    if shape[0] in _CHANNELS and shape[2] in _CHANNELS:
        raise InputError(f"the channel axis of shape {shape} is ambiguous: pass a Pillow image")
    return images if shape[2] in _CHANNELS else images.transpose(0, 2, 3, 1)


def to_uint8(values: NDArray[Any]) -> Pixels:
    """Scale bool, uint16 or floats in 0..1 to 0..255."""
    if values.dtype == np.uint8:
        return values
    if values.dtype.kind == "b":
        return np.where(values, np.uint8(255), np.uint8(0))
    if values.dtype.kind == "u" and values.dtype.itemsize == 2:
        return ((values.astype(np.uint32) + 128) // 257).astype(np.uint8)
    if values.dtype.kind != "f":
        raise InputError(f"the range of {values.dtype} pixels is ambiguous: pass uint8, or floats in 0..1")
    low, high = float(values.min()), float(values.max())
    if not np.isfinite([low, high]).all():
        raise InputError("the pixels hold NaN or infinity")
    if low < -_ROUNDING or high > 1 + _ROUNDING:
        raise InputError(
            f"float pixels must lie in 0..1, not {low:.3g}..{high:.3g}: "
            "pass images that are not normalised, and 0..255 as uint8"
        )
    scaled: Pixels = np.rint(values.astype(np.float32) * 255).astype(np.uint8)
    return scaled
