"""The images on which an export is calibrated and checked."""

from itertools import islice
from typing import Any

import numpy as np

from hypermix_fast.common.errors import InputError
from hypermix_fast.data import Resize, each_image, open_split, read_images, synthetic_images
from hypermix_fast.data.images.pixels import Pixels
from hypermix_fast.data.images.reading import is_path

CALIBRATION_IMAGES = 128
HELD_OUT_IMAGES = 32
MIN_IMAGES = 8


def check_images(size: int) -> Pixels:
    return synthetic_images(5, 1).load_all(size)


def calibration_images(data: Any, resize: int | Resize) -> tuple[Pixels, Pixels]:
    """Images to calibrate on, and others to check on, from the training split or from unlabelled images."""
    try:
        images = open_split(data, "train")
    except InputError:
        sources: Any = each_image(data)
        if is_path(data):
            sources = list(sources)
        if hasattr(sources, "__len__"):
            chosen = [sources[row] for row in _draw(len(sources))]
        else:  # A stream may be endless, so its first images are used.
            first = read_images(islice(sources, CALIBRATION_IMAGES + HELD_OUT_IMAGES), resize)
            chosen = list(first[_draw(len(first))])
        pixels = read_images(chosen, resize)
    else:
        pixels = images.load(_draw(len(images)), resize)
    held = min(HELD_OUT_IMAGES, max(len(pixels) // 5, MIN_IMAGES // 2))
    return pixels[held:], pixels[:held]


def _draw(count: int) -> list[int]:
    if count < MIN_IMAGES:
        raise InputError(f"int8 needs at least {MIN_IMAGES} images to calibrate on, and there are {count}")
    return list(np.random.default_rng(0).permutation(count)[: CALIBRATION_IMAGES + HELD_OUT_IMAGES])
