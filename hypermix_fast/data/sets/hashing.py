"""The picture hashes of an image set."""

import numpy as np
from numpy.typing import ArrayLike

from hypermix_fast.data.images.identity import Hashes, hash_pictures
from hypermix_fast.data.images.pixels import Pixels
from hypermix_fast.data.sets.image_set import ImageSet

# A crop is rounded to whole pixels. At a smaller size, that would move a photo too far from its resized copy.
_SIZE = 128
_CHUNK = 256


def hash_images(
    images: ImageSet, indices: ArrayLike | None = None, pixels: Pixels | None = None, *, bursts: bool = False
) -> Hashes:
    """Hash these images of a set, or all. Pass their `pixels` if you have them, to save a second read."""
    size = min(_SIZE, images.native_size)
    if pixels is not None and pixels.shape[1] >= size:
        return hash_pictures(pixels, bursts=bursts)
    rows = np.arange(len(images)) if indices is None else np.asarray(indices)
    chunks = np.split(rows, range(_CHUNK, len(rows), _CHUNK))
    return np.concatenate([hash_pictures(images.load(chunk, size), bursts=bursts) for chunk in chunks])
