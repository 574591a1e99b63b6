"""Image sets that are decoded once, however many parts of a run read them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from hypermix_fast.data import Failure, ImageSet, ImageSource, Resize
from hypermix_fast.data.episodes import Indices
from hypermix_fast.data.images.identity import Hashes
from hypermix_fast.data.images.pixels import Pixels
from hypermix_fast.data.sets.hashing import hash_images
from hypermix_fast.data.sets.stores import Store


class Decoded(Store):
    """Stands in for a set's store. The first read decodes the whole set, and later ones reuse the pixels."""

    def __init__(self, images: ImageSet, resize: Resize, progress: bool) -> None:
        self.images, self.resize, self.progress = images, resize, progress
        self._order = np.argsort(images.rows)
        self._sorted_rows = images.rows[self._order]

    @cached_property
    def pixels(self) -> Pixels:
        return self.images.load_all(self.resize, self.progress)

    @cached_property
    def hashes(self) -> Hashes:
        return hash_images(self.images, pixels=self.pixels)

    def places(self, rows: Sequence[int] | Indices) -> Indices:
        """Where these rows of the original store are in `pixels` and `hashes`."""
        return self._order[np.searchsorted(self._sorted_rows, rows)]

    def read(self, rows: Sequence[int], resize: Resize) -> tuple[Pixels, list[Failure]]:
        if resize != self.resize:
            return self.images.store.read(rows, resize)
        return self.pixels[self.places(rows)], []

    def source(self, row: int) -> ImageSource:
        return self.images.store.source(row)

    def name(self, row: int, class_name: str) -> str:
        return self.images.store.name(row, class_name)

    def contents(self, rows: Sequence[int]) -> Iterator[object]:
        return self.images.store.contents(rows)


def decode_once(images: ImageSet, resize: Resize, progress: bool = False) -> ImageSet:
    """The same images. They, and every selection from them, share one decoding at this size."""
    if isinstance(images.store, Decoded) and images.store.resize == resize:
        return images
    return replace(images, store=Decoded(images, resize, progress))


def all_pixels(images: ImageSet, resize: Resize, progress: bool = False) -> Pixels:
    """`images.load_all`, without a second copy of pixels that are decoded already."""
    store = images.store
    if (
        isinstance(store, Decoded)
        and store.resize == resize
        and np.array_equal(images.rows, store.images.rows)
    ):
        return store.pixels
    return images.load_all(resize, progress)
