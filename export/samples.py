"""The images on which an export is calibrated and checked."""

from collections.abc import Iterator, Mapping, Sized
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from hypermix_fast.common.errors import InputError
from hypermix_fast.data import Resize, each_image, open_split, read_images, synthetic_images
from hypermix_fast.data.images.pixels import Pixels
from hypermix_fast.data.images.reading import is_path
from hypermix_fast.prediction.classifier import FewShotClassifier

CALIBRATION_IMAGES = 128
HELD_OUT_IMAGES = 32
MIN_IMAGES = 8


def check_images(size: int) -> Pixels:
    return synthetic_images(5, 1).load_all(size)


def photos_of(classifier: FewShotClassifier) -> list[Path]:
    """A classifier's own photos, negatives included, as far as they are still where they were."""
    names = classifier.names + (classifier.negatives.names if classifier.negatives else [])
    found = [path for path in map(Path, names) if path.is_absolute() and path.is_file()]
    if len(found) < max(MIN_IMAGES, len(names) / 2):
        raise InputError(
            f"int8 is calibrated on photos, and {len(found):,} of this classifier's {len(names):,} are files "
            "that still exist: pass --calibrate DATA, with images like the ones that it will see"
        )
    return found


def calibration_images(data: Any, resize: int | Resize) -> tuple[Pixels, Pixels]:
    """Images to calibrate on, and others to check on, from the training split or from unlabelled images."""
    pixels = _sample(data, resize)
    held = min(HELD_OUT_IMAGES, max(len(pixels) // 5, MIN_IMAGES // 2))
    return pixels[held:], pixels[:held]


def _sample(data: Any, resize: int | Resize) -> Pixels:
    try:
        images = None if isinstance(data, Iterator) else open_split(data, "train")
    except InputError:
        if isinstance(data, Mapping):
            raise
        images = None
    if images is not None:
        return images.load(_draw(len(images)), resize)
    sources: Any = list(each_image(data)) if is_path(data) else each_image(data)
    if isinstance(sources, Sized):
        return read_images([sources[row] for row in _draw(len(sources))], resize)  # type: ignore[index]
    # A stream may be endless, so its first images are used.
    first = read_images(islice(sources, CALIBRATION_IMAGES + HELD_OUT_IMAGES), resize)
    return first[_draw(len(first))]


def _draw(count: int) -> list[int]:
    if count < MIN_IMAGES:
        raise InputError(f"int8 needs at least {MIN_IMAGES} images to calibrate on, and there are {count}")
    return list(np.random.default_rng(0).permutation(count)[: CALIBRATION_IMAGES + HELD_OUT_IMAGES])
