"""The images on which an export is calibrated and checked."""

from pathlib import Path

import numpy as np

from hypermix_fast.common.errors import InputError
from hypermix_fast.data import DataSource, find_images, open_split, read_images, synthetic_images
from hypermix_fast.data.images.pixels import Pixels
from hypermix_fast.data.images.reading import is_path

CALIBRATION_IMAGES = 128
HELD_OUT_IMAGES = 32
MIN_IMAGES = 8


def check_images(size: int) -> Pixels:
    return synthetic_images(5, 1).load_all(size)


def calibration_images(data: DataSource, size: int) -> tuple[Pixels, Pixels]:
    """Images to calibrate on, and others to check on, from the training split or a plain folder of photos."""
    try:
        images = open_split(data, "train")
    except InputError:
        if not is_path(data) or not Path(str(data)).is_dir() or not (paths := list(find_images([str(data)]))):
            raise
        pixels = read_images([paths[row] for row in _draw(len(paths))], size)
    else:
        pixels = images.load(_draw(len(images)), size)
    held = min(HELD_OUT_IMAGES, max(len(pixels) // 5, MIN_IMAGES // 2))
    return pixels[held:], pixels[:held]


def _draw(count: int) -> list[int]:
    if count < MIN_IMAGES:
        raise InputError(f"int8 needs at least {MIN_IMAGES} images to calibrate on, and there are {count}")
    return list(np.random.default_rng(0).permutation(count)[: CALIBRATION_IMAGES + HELD_OUT_IMAGES])
