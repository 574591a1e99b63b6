"""Reading many images at once."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from hypermix_fast.common.arrays import as_array
from hypermix_fast.common.errors import InputError, check_range
from hypermix_fast.common.machine import ahead, count_cores
from hypermix_fast.data.images.failures import Failure, raise_failures
from hypermix_fast.data.images.pixels import Pixels, is_array
from hypermix_fast.data.images.png import read_plain_pngs
from hypermix_fast.data.images.reading import ImageSource, is_encoded, is_path, read_pixels
from hypermix_fast.data.images.resizing import Resize, as_resize

_MAX_THREADS = 16
# Below these, decoding an image takes less time than switching to another thread.
_THREADED_SIZE = 96
_THREADED_FILE = 8192
_PART = 64

Reader = Callable[[Sequence[ImageSource], Resize], tuple[Pixels, list[Failure]]]


class ImageBatch(NamedTuple):
    """A batch from `stream_images`.

    Args:
        sources: The images that could be read, as they were given.
        pixels: Their pixels, as uint8 [n, size, size, 3].
        failures: The images that could not be read.
        positions: The place of each of `sources` among all the images, counting from 0.
    """

    sources: list[ImageSource]
    pixels: Pixels
    failures: list[Failure]
    positions: list[int]


def read_batch(sources: Sequence[ImageSource], size: int | Resize) -> tuple[Pixels, list[Failure]]:
    """Decode images, on several threads if they are large. The rows of those that fail are left unset."""
    resize = as_resize(size)
    pixels = np.empty((len(sources), resize.size, resize.size, 3), np.uint8)
    threads = _threads(sources, resize.size)
    step = max(1, min(_PART, len(sources) // (4 * threads))) if threads > 1 else _PART

    def read(start: int) -> list[Failure]:
        failures = []
        for offset in read_plain_pngs(sources[start : start + step], pixels[start : start + step]):
            row = start + offset
            try:
                if isinstance(sources[row], InputError):
                    raise sources[row]
                pixels[row] = read_pixels(sources[row], resize)
            except InputError as error:
                failures.append(Failure(row, sources[row], str(error)))
        return failures

    starts = range(0, len(sources), step)
    if threads <= 1:
        return pixels, [failure for start in starts for failure in read(start)]
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(threads) as pool:
        return pixels, [failure for part in pool.map(read, starts) for failure in part]


def read_images(sources: Iterable[ImageSource], size: int | Resize) -> Pixels:
    """Read images as uint8 [n, size, size, 3]. One error lists those that cannot be read.

    Args:
        sources: Images of any kind that `read_image` takes, or one array of images.
        size: The side of the results in pixels, or a model's `Resize`.
    """
    resize = as_resize(size)
    if _is_ready(sources, resize):
        return np.array(as_array(sources), order="C")
    batch = _sift(read_batch, list(_pairs(sources, resize)), resize, 0)
    raise_failures(batch.failures)
    return batch.pixels


def stream_images(
    sources: Iterable[ImageSource], size: int | Resize, batch_size: int = 64, *, read: Reader = read_batch
) -> Iterator[ImageBatch]:
    """Yield batches in order, reading one ahead. A bad image is reported in its batch, and stops nothing.

    Args:
        sources: Images of any kind that `read_image` takes, or one array of images.
        size: The side of the results in pixels, or a model's `Resize`.
        batch_size: How many images a batch holds, failures included.
        read: The function that decodes a batch, for an engine that has a decoder of its own.
    """
    resize = as_resize(size)
    check_range("the batch size", batch_size, 1)
    if _is_ready(sources, resize):
        array = as_array(sources)
        for start in range(0, len(array), batch_size):
            pixels = np.require(array[start : start + batch_size], requirements=["C", "W"])
            yield ImageBatch(list(pixels), pixels, [], list(range(start, start + len(pixels))))
        return
    remaining = _pairs(sources, resize)
    batches = iter(lambda: list(islice(remaining, batch_size)), [])
    yield from ahead(partial(_sift, read, batch, resize, n * batch_size) for n, batch in enumerate(batches))


def _is_ready(sources: Any, resize: Resize) -> bool:
    """Whether this is an array or a tensor that already holds the pixels."""
    shape = (resize.size, resize.size, 3)
    return is_array(sources) and tuple(sources.shape[1:]) == shape and str(sources.dtype).endswith("uint8")


def _pairs(sources: Iterable[ImageSource], resize: Resize) -> Iterator[tuple[ImageSource, ImageSource]]:
    """Pair each source with what to decode for it: itself, or its pixels if it may not last."""
    if is_path(sources) or is_encoded(sources) or not isinstance(sources, Iterable):
        raise InputError(f"expected several images, not one {type(sources).__name__}: put it in a list")
    # The rows of one colour image would pass for a batch of thin grey ones.
    shape = tuple(getattr(sources, "shape", ())) if is_array(sources) else ()
    if len(shape) == 3 and shape[2] in (1, 3, 4):
        raise InputError(f"an array of shape {shape} is one image, not several: put it in a list")
    steady = isinstance(sources, Sequence) or is_array(sources)
    return (
        (
            source,
            source if steady or isinstance(source, str | os.PathLike | bytes) else _read_now(source, resize),
        )
        for source in sources
    )


def _read_now(source: ImageSource, resize: Resize) -> Image.Image | InputError:
    """A generator may refill or close an image as soon as it is asked for the next."""
    try:
        return Image.fromarray(read_pixels(source, resize))
    except InputError as error:
        return InputError(str(error))


def _sift(
    read: Reader, pairs: list[tuple[ImageSource, ImageSource]], resize: Resize, start: int
) -> ImageBatch:
    pixels, failures = read([readable for _, readable in pairs], resize)
    good = sorted(set(range(len(pairs))) - {failure.position for failure in failures})
    return ImageBatch(
        [pairs[row][0] for row in good],
        pixels[good] if failures else pixels,
        [Failure(start + row, pairs[row][0], reason) for row, _, reason in failures],
        [start + row for row in good],
    )


def _threads(sources: Sequence[ImageSource], size: int) -> int:
    heavy = size >= _THREADED_SIZE
    for source in sources[:: len(sources) // 4 + 1]:
        with suppress(OSError, ValueError):
            heavy = heavy or (is_path(source) and os.stat(source).st_size > _THREADED_FILE)  # noqa: PTH116
        heavy = heavy or (isinstance(source, bytes) and len(source) > _THREADED_FILE)
    # Two threads cannot share an open file, or a Pillow image that has yet to load from its file.
    files = [id(source) for source in sources if getattr(source, "fp", None) or hasattr(source, "read")]
    return min(count_cores(), _MAX_THREADS, len(sources)) if heavy and len(set(files)) == len(files) else 1
