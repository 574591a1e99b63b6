"""From images in any form to features. One chunk is decoded while the one before it is embedded."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TypeVar

import numpy as np

from hypermix_fast.common.arrays import Floats, check_finite
from hypermix_fast.common.machine import ahead
from hypermix_fast.common.progress import track
from hypermix_fast.data import ImageBatch, ImageSet, ImageSource, stream_images
from hypermix_fast.data.episodes import Indices
from hypermix_fast.data.images.batches import Reader, read_batch
from hypermix_fast.data.images.failures import raise_failures
from hypermix_fast.data.images.identity import Hashes
from hypermix_fast.data.images.pixels import Pixels
from hypermix_fast.data.sets.hashing import hash_images
from hypermix_fast.data.sets.stores import Files
from hypermix_fast.engines.batching import chunk_size, stream_size
from hypermix_fast.engines.protocol import Engine

Extra = TypeVar("Extra")


def embed_images(
    engine: Engine,
    images: ImageSet,
    indices: Indices | None = None,
    progress: bool = False,
    early: bool = False,
) -> Floats:
    """The features [len(indices), D] of these images, or of all."""
    return _embed(engine, images, indices, progress, early, lambda rows, pixels: None)[0]


def embed_and_hash(
    engine: Engine,
    images: ImageSet,
    indices: Indices | None = None,
    progress: bool = False,
    bursts: bool = False,
    early: bool = False,
) -> tuple[Floats, Hashes]:
    """The results of `embed_images` and `hash_images`, from one decoding where its pixels serve both."""
    features, hashes = _embed(
        engine, images, indices, progress, early, partial(hash_images, images, bursts=bursts)
    )
    return features, np.concatenate(hashes)


def stream_features(
    engine: Engine, sources: Iterable[ImageSource], batch_size: int | None = None, early: bool = False
) -> Iterator[tuple[ImageBatch, Floats]]:
    """Yield each batch with the features of its readable images, in bounded memory."""
    if batch_size is None:
        batch_size = stream_size(engine.hardware, engine.image_size)
    embed = _embedder(engine, early)
    for batch in stream_images(sources, engine.resize, batch_size, read=_jpeg_reader(engine) or read_batch):
        yield batch, embed(batch.pixels)


def _embed(
    engine: Engine,
    images: ImageSet,
    indices: Indices | None,
    progress: bool,
    early: bool,
    examine: Callable[[Indices, Pixels], Extra],
) -> tuple[Floats, list[Extra]]:
    """The features, and what `examine` makes of each chunk's rows and pixels on the decoding thread."""
    chosen = np.arange(len(images)) if indices is None else indices
    step = chunk_size(engine.hardware, engine.image_size)

    def read(rows: Indices) -> tuple[Pixels, Extra]:
        pixels = _load(engine, images, rows)
        return pixels, examine(rows, pixels)

    # A short last chunk joins the one before it, or a GPU would prepare another batch size for it alone.
    short = step // 4 if engine.hardware == "cuda" else 0
    chunks = np.split(chosen, range(step, len(chosen) - short, step))
    embed, parts, extras = _embedder(engine, early), [], []
    engine.expect(len(chosen))
    with track("Embedding images", len(chosen), progress) as advance:
        for pixels, extra in ahead(partial(read, rows) for rows in chunks):
            parts.append(embed(pixels))
            extras.append(extra)
            advance(len(pixels))
    features = np.concatenate(parts)
    check_finite(features, lambda rows: images.names(chosen[rows]))
    return features, extras


def _embedder(engine: Engine, early: bool) -> Callable[[Pixels], Floats]:
    return partial(engine.embed, early=True) if early else engine.embed


def _load(engine: Engine, images: ImageSet, rows: Indices) -> Pixels:
    if isinstance(images.store, Files) and (read := _jpeg_reader(engine)):
        pixels, failures = read([images.store.source(row) for row in images.rows[rows]], engine.resize)
        raise_failures(failures)
        return pixels
    return images.load(rows, engine.resize)


def _jpeg_reader(engine: Engine) -> Reader | None:
    """Only the torch engine has one, because an export has to run without torch."""
    return getattr(engine, "jpeg_reader", None)
