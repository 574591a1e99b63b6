"""Arrays and tensors as uint8 pixels, whatever their channel order and number type."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hypermix_fast.common.arrays import as_array
from hypermix_fast.common.errors import InputError

Pixels = NDArray[np.uint8]

_CHANNELS = (1, 3, 4)
_ROUNDING = 1e-3
_FEWEST_FEATURES = 16
_UNRELATED = 0.75


def is_array(value: object) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype")


def has_image_shape(shape: tuple[int, ...]) -> bool:
    """Whether an array of this shape is one image, and not a batch of them."""
    return len(shape) == 2 or (len(shape) == 3 and (shape[0] in _CHANNELS or shape[2] in _CHANNELS))


def check_not_features(array: Any) -> None:
    """Refuse float features [D] or [n, D], which would otherwise pass for one grey image.

    Neighbouring columns of a picture are much more alike than distant ones. Those of features are not.
    """
    shape = tuple(array.shape)
    if len(shape) not in (1, 2) or 0 in shape:
        return
    values = as_array(array)
    if len(shape) == 1 and values.dtype.kind in "iuf":
        raise InputError(
            f"an array of shape {shape} is not an image. This call takes images, not features; "
            "pass the content of an image file as bytes"
        )
    if values.dtype.kind == "f" and shape[0] != shape[1] >= _FEWEST_FEATURES:
        near, far = (np.abs(values - np.roll(values, step, 1)).mean() for step in (1, shape[1] // 2))
        if near > _UNRELATED * far:
            raise InputError(
                f"an array of {values.dtype} with shape {shape} looks like features, and this call takes "
                "images. If it is one grey image, pass it with a channel axis, as [H, W, 1]"
            )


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
