"""Labelled images that are decoded on demand."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hypermix_fast.common.arrays import as_array
from hypermix_fast.common.errors import InputError
from hypermix_fast.common.progress import track
from hypermix_fast.data.images.failures import Failure, raise_failures
from hypermix_fast.data.images.pixels import Pixels, is_array
from hypermix_fast.data.images.reading import (
    ImageSource,
    describe,
    encoded_bytes,
    is_encoded,
    is_path,
    shorter_side,
)
from hypermix_fast.data.images.resizing import Resize, as_resize
from hypermix_fast.data.sets import cache
from hypermix_fast.data.sets.labels import check_spellings, checked_labels
from hypermix_fast.data.sets.order import natural_order, spread
from hypermix_fast.data.sets.stores import Array, Files, Items, Store

ClassNames = Sequence[str] | Mapping[Any, str] | None

_CHUNK_BYTES = 2**24
# Raise this when a file would decode to other pixels than before, so that cached pixels are not reused.
_DECODER = 2


@dataclass(frozen=True, eq=False, repr=False)
class ImageSet:
    """Labelled images in order of class, decoded on demand. Get one from `open_split` or `from_arrays`.

    Args:
        store: Where the images are kept: in files, an array or a Dataset.
        rows: Each image's row in the store, as int64 [n].
        labels: Each image's index into `classes`, as int64 [n].
        classes: The class names. Every class has at least one image.
        novel: False if the training split has some of these class names too.
        named: False if the class names are only the labels' numbers.
    """

    store: Store
    rows: NDArray[np.int64]
    labels: NDArray[np.int64]
    classes: list[str]
    novel: bool = True
    named: bool = True

    @staticmethod
    def from_arrays(images: Any, labels: Any, classes: ClassNames = None) -> "ImageSet":
        """Make a set from images and their labels. An array is not copied.

        Args:
            images: An array or tensor [n, H, W, C], [n, C, H, W] or [n, H, W], or a list of any images.
            labels: One label for each image, as text or as whole numbers. Classes go in order of label.
            classes: The class names, as `classes[label]`. By default a label is its own name.
        """
        is_one_file = is_path(images) or is_encoded(images)
        if is_one_file or not all(hasattr(values, "__len__") for values in (images, labels)):
            raise InputError("images and labels must each be an array or a sequence")
        if len(images) != len(labels):
            raise InputError(f"there are {len(images):,} images but {len(labels):,} labels")
        if not len(images):
            raise InputError("there are no images")
        if not is_array(images) or (array := as_array(images)).dtype.kind in "OU":
            # An open file is read now, since it may be closed by the time that its image is needed.
            sources = [encoded_bytes(image) if is_encoded(image) else image for image in images]
            return ImageSet.from_store(Items(sources.__getitem__), labels, classes)
        if array.ndim == 2:
            raise InputError(
                f"an array of shape {array.shape} holds no images: pass features to evaluate_features"
            )
        return ImageSet.from_store(Array(array), labels, classes)

    @staticmethod
    def from_store(store: Store, labels: Any, classes: ClassNames = None, rows: Any = None) -> "ImageSet":
        """Make a set from some or all of a store's images.

        Args:
            store: Where the images are kept.
            labels: One label for each of `rows`, as text or as whole numbers.
            classes: The class names, as `classes[label]`. By default a label is its own name.
            rows: The store's rows to use, as an array. By default, all of them.
        """
        values, dense = np.unique(checked_labels(labels), return_inverse=True)
        names = [str(value) if classes is None else _class_name(classes, value) for value in values.tolist()]
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise InputError(f"two classes are named {repeated[0]!r}")
        rows = np.arange(len(dense)) if rows is None else rows
        text = values.dtype.kind == "U"
        if text and classes is None:
            check_spellings(names)
        images = ImageSet(store, rows.astype(np.int64), dense, names, named=text or classes is not None)
        return images.by_name() if text else images.select(np.arange(len(rows)))

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return f"ImageSet({len(self):,} images, {len(self.classes):,} classes)"

    def load(self, indices: ArrayLike, size: int | Resize) -> Pixels:
        """Decode some of the images, as uint8 [len(indices), size, size, 3].

        Args:
            indices: The positions of the images in this set.
            size: The side of the results in pixels, or a model's `Resize`.
        """
        return self._gather(self._checked(indices), as_resize(size), False)

    def load_all(self, size: int | Resize, progress: bool = False) -> Pixels:
        """Decode all images as uint8 [n, size, size, 3]. A large set is memory-mapped from the cache.

        Args:
            size: The side of the results in pixels, or a model's `Resize`.
            progress: Whether to show a progress bar.
        """
        resize, indices = as_resize(size), np.arange(len(self))
        if len(self) * resize.size**2 * 3 <= cache.memory_budget():
            return self._gather(indices, resize, progress)
        place = self.store.prefix if isinstance(self.store, Files) else None
        version = self.store.version(self.rows.tolist())
        return cache.mapped(
            (len(self), resize.size, resize.size, 3),
            lambda: self._chunks(indices, resize, progress),
            cache.digest([place, self.names(indices), resize.size, resize.rule]),
            None if version is None else cache.digest([_DECODER, *version]),
        )

    def names(self, indices: ArrayLike) -> list[str]:
        """Give each file's path under the data folder, or class/row for images that are not files.

        Args:
            indices: The positions of the images in this set.
        """
        indices = self._checked(indices)
        pairs = zip(self.rows[indices].tolist(), self.labels[indices].tolist(), strict=True)
        return [self.store.name(row, self.classes[label]) for row, label in pairs]

    def sources(self) -> Iterable[ImageSource]:
        """Each image in order, as a path or as the object that was given."""
        sources = map(self.store.source, self.rows.tolist())
        # A list is decoded in parallel, but a Dataset's images may not all fit in memory.
        return sources if isinstance(self.store, Items) else list(sources)

    @cached_property
    def native_size(self) -> int:
        """The median shorter side of a few images."""
        rows = spread(self.rows.tolist(), 9)
        sides = sorted(filter(None, (shorter_side(self.store.source(row)) for row in rows)))
        if not sides:
            self.load([0], 1)  # None could be opened, so this raises an error with the reason.
        return sides[len(sides) // 2]

    def select(self, indices: ArrayLike) -> "ImageSet":
        """Make a subset, in order of class. Empty classes are dropped, and the labels renumbered.

        Args:
            indices: The positions of the images in this set.
        """
        indices = self._checked(indices)
        indices = indices[np.argsort(self.labels[indices], kind="stable")]
        kept, labels = np.unique(self.labels[indices], return_inverse=True)
        classes = [self.classes[label] for label in kept]
        return replace(self, rows=self.rows[indices], labels=labels.astype(np.int64), classes=classes)

    def by_name(self) -> "ImageSet":
        """The same images, with their classes sorted by name, as class folders are."""
        if not self.named:
            return self
        order = sorted(range(len(self.classes)), key=lambda label: natural_order(self.classes[label]))
        classes = [self.classes[label] for label in order]
        return replace(self, labels=np.argsort(order)[self.labels], classes=classes).select(
            np.arange(len(self))
        )

    def fingerprint(self) -> str:
        """A short hash of the classes, names and contents. Moving the data does not change it."""
        names = self.names(np.arange(len(self)))
        return cache.digest(
            [self.classes, self.labels.tolist(), names, *self.store.contents(self.rows.tolist())]
        )

    def _checked(self, indices: ArrayLike) -> NDArray[np.int64]:
        array = as_array(indices)
        if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
            raise InputError(
                f"indices must be a list of whole numbers, not {array.dtype} of shape {array.shape}"
            )
        if (outside := array[(array < 0) | (array >= len(self))]).size:
            raise InputError(f"index {outside[0]} is out of range for {len(self):,} images")
        return array.astype(np.int64)

    def _gather(self, indices: NDArray[np.int64], resize: Resize, progress: bool) -> Pixels:
        pixels, start = np.empty((len(indices), resize.size, resize.size, 3), np.uint8), 0
        for chunk in self._chunks(indices, resize, progress):
            pixels[start : start + len(chunk)] = chunk
            start += len(chunk)
        return pixels

    def _chunks(self, indices: NDArray[np.int64], resize: Resize, progress: bool) -> Iterator[Pixels]:
        """Yield the pixels in order, then raise if any image was bad, so that one error names them all."""
        step = max(1, min(self.store.rows_at_once, _CHUNK_BYTES // (resize.size**2 * 3)))
        bad = []
        with track("Reading images", len(indices), progress) as advance:
            for start in range(0, len(indices), step):
                part = indices[start : start + step]
                pixels, failures = self.store.read(self.rows[part].tolist(), resize)
                for position, source, reason in failures:
                    name = describe(source, self.names([part[position]])[0])
                    bad.append(Failure(start + position, name, reason))
                yield pixels
                advance(len(part))
        raise_failures(bad)


def _class_name(classes: Any, label: int | str) -> str:
    if isinstance(classes, Mapping):
        known = label in classes
    else:
        known = isinstance(label, int) and 0 <= label < len(classes)
    if not known:
        raise InputError(f"label {label!r} has no name among the {len(classes):,} class names")
    return str(classes[label])
