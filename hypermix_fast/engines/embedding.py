"""From images in any form to features. One batch is decoded while the one before it is embedded."""

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np

from hypermix_fast.common.arrays import Floats, check_finite
from hypermix_fast.common.progress import track
from hypermix_fast.data import ImageBatch, ImageSet, ImageSource, stream_images
from hypermix_fast.data.episodes import Indices
from hypermix_fast.data.images.batches import one_ahead
from hypermix_fast.engines.protocol import Engine

_CHUNK_BYTES = 2**24
_STREAM_IMAGES = 64


def embed_images(
    engine: Engine, images: ImageSet, indices: Indices | None = None, progress: bool = False
) -> Floats:
    """Decode and embed these images, or all, a chunk at a time: [len(indices), D]."""
    chosen = np.arange(len(images)) if indices is None else indices
    step = min(1024, max(1, _CHUNK_BYTES // (3 * engine.image_size**2 * 64)) * 64)
    parts = []
    loads = (
        partial(images.load, chosen[start : start + step], engine.image_size)
        for start in range(0, len(chosen), step)
    )
    with track("Embedding images", len(chosen), progress) as advance:
        for pixels in one_ahead(loads):
            parts.append(engine.embed(pixels))
            advance(len(parts[-1]))
    features = np.concatenate(parts)
    check_finite(features, lambda rows: images.names(chosen[rows]))
    return features


def stream_features(
    engine: Engine, sources: Iterable[ImageSource], batch_size: int | None = None
) -> Iterator[tuple[ImageBatch, Floats]]:
    """Yield each batch with the features of its readable images, in bounded memory."""
    if batch_size is None:
        batch_size = max(1, min(_STREAM_IMAGES, 2 * _CHUNK_BYTES // (3 * engine.image_size**2)))
    for batch in stream_images(sources, engine.image_size, batch_size):
        yield batch, engine.embed(batch.pixels) if batch.sources else np.empty((0, engine.dim), np.float32)
