"""Images to label, from any source to scores, a batch at a time."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from hypermix_fast.common.errors import InputError
from hypermix_fast.data import Failure, ImageSource, find_images, stream_images
from hypermix_fast.data.images.pixels import is_array
from hypermix_fast.data.images.reading import is_path
from hypermix_fast.prediction.support import Support

_BATCH = 64
_BATCH_BYTES = 2**25


class Scored(NamedTuple):
    source: ImageSource
    score: float
    best: int


def each_image(images: Any) -> Iterable[ImageSource]:
    """One image or several. A folder stands for the images under it."""
    if is_path(images):
        return find_images(images)
    if is_array(images):
        shape = tuple(images.shape)
        return [images] if len(shape) == 2 or (len(shape) == 3 and _has_channels(shape)) else images
    if isinstance(images, Image.Image):
        return [images]
    if not isinstance(images, Iterable):
        raise InputError(f"expected images, paths or a folder, not {type(images).__name__}")
    sources = (
        source
        for item in images
        for source in (find_images(item) if is_path(item) and Path(item).is_dir() else [item])
    )
    # A list is decoded in parallel, which the images of a generator cannot be.
    return list(sources) if isinstance(images, list | tuple) else sources


def score_images(support: Support, images: Any) -> Iterator[Scored | Failure]:
    """Yield each image's result in order."""
    engine = support.engine
    # Every batch encodes the support set again, so a larger set gets larger batches.
    size = max(1, min(max(_BATCH, len(support.labels) // 8), _BATCH_BYTES // (3 * engine.image_size**2)))
    for batch in stream_images(each_image(images), engine.image_size, size):
        results: dict[int, Scored | Failure] = {failure.position: failure for failure in batch.failures}
        if batch.sources:
            features = engine.embed(batch.pixels)
            finite = np.asarray(np.isfinite(features).all(1))
            scores, best = support.classify(np.where(finite[:, None], features, 0))
            for row, (position, source) in enumerate(zip(batch.positions, batch.sources, strict=True)):
                results[position] = (
                    Scored(source, float(scores[row]), int(best[row]))
                    if finite[row]
                    else Failure(position, source, "its features are NaN or infinite")
                )
        yield from (results[position] for position in sorted(results))


def _has_channels(shape: tuple[int, ...]) -> bool:
    return shape[2] in (1, 3, 4) or shape[0] in (1, 3, 4)
