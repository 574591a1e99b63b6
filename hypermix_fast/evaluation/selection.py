"""The images that a test draws from: its data without small classes, and a second set of unknowns."""

import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hypermix_fast.common.arrays import Floats, as_array, check_finite
from hypermix_fast.common.errors import InputError
from hypermix_fast.common.text import some_of
from hypermix_fast.data import DataSource, ImageSet, ImageSource, open_split
from hypermix_fast.data.episodes import Indices, index_labels
from hypermix_fast.data.images.identity import Hashes, group_copies
from hypermix_fast.data.images.pixels import is_array
from hypermix_fast.data.images.reading import is_one_image, is_path
from hypermix_fast.data.sets.cache import digest
from hypermix_fast.data.sets.hashing import hash_images
from hypermix_fast.data.sets.layouts import WHOLE
from hypermix_fast.data.sets.queries import is_labelled
from hypermix_fast.data.sets.splits import layout_of
from hypermix_fast.data.sets.stores import Array, Store
from hypermix_fast.evaluation.copies import SKIP_ADVICE
from hypermix_fast.evaluation.pool import UNKNOWN, seen_classes
from hypermix_fast.evaluation.protocols import MetaTest, Sampled

_CHECKSUM_BYTES = 2**22


class Selection:
    """`images` holds the `own` images of the test's data, and after them those of the unknown data.

    Which images are left out never depends on the model, so all models get the same episodes.
    """

    def __init__(self, data: DataSource, unknown_data: Any, split: str, test: MetaTest, skip: bool) -> None:
        self.test, self.whole = test, open_split(data, split)
        self._fingerprints = {"data_fingerprint": _start_fingerprint(self.whole)}
        self._record = {"data": name_of(data), "split": WHOLE if WHOLE in layout_of(data).splits else split}
        needed, needed_unknown = test.fewest_images(unknown_data is not None)
        self.images = self.whole
        self.left_out: dict[str, Any] = {"skipped_classes": []}
        if skip:
            self.images = self._without_small(self.whole, self._different_pictures(), needed)
        self.own = len(self.images)
        if unknown_data is not None:
            unknown = _open_unknown(unknown_data, split)
            self._record["unknown_data"] = name_of(unknown_data)
            self._fingerprints["unknown_fingerprint"] = _start_fingerprint(unknown)
            unknown = self._without_shared(unknown)
            if skip:
                unknown = self._without_small(unknown, np.bincount(unknown.labels), needed_unknown, UNKNOWN)
            self.images = _joined(self.images, unknown)

    def sample(self, count: int | None) -> Sampled:
        return _sample(self.test, count, self.images.labels, self.own, self.images.classes)

    def record(self) -> dict[str, Any]:
        """What a report says of the data."""
        return self._record | {name: result() for name, result in self._fingerprints.items()} | self.left_out

    @cached_property
    def _hashes(self) -> Hashes:
        return hash_images(self.whole)

    def _different_pictures(self) -> Indices:
        """How many pictures each class has to itself. Copies count once, as they may not meet."""
        labels = self.whole.labels
        groups = group_copies(self._hashes, labels)
        counted = np.setdiff1d(groups, groups[labels != labels[groups]])
        return np.bincount(labels[counted], minlength=len(self.whole.classes))

    def _without_small(self, images: ImageSet, sizes: Indices, needed: int, prefix: str = "") -> ImageSet:
        small = _small_classes(sizes, needed)
        self.left_out["skipped_classes"] += [
            prefix + images.classes[label] for label in np.flatnonzero(small)
        ]
        return images.select(np.flatnonzero(~small[images.labels]))

    def _without_shared(self, unknown: ImageSet) -> ImageSet:
        """What the test's data also has may be known in an episode, so it cannot serve as unknown."""
        whole, count = self.whole, len(self.whole)
        labels = np.concatenate([whole.labels, unknown.labels + len(whole.classes)])
        groups = group_copies(np.concatenate([self._hashes, hash_images(unknown)]), labels)[count:]
        shared = np.isin(_plain(unknown.classes), [name for name in _plain(whole.classes) if name])
        if len(unknown.classes) > 1:  # A folder of unlabelled images is not one class.
            shared |= seen_classes(unknown.labels, groups < count)
        kept = ~shared[unknown.labels] & (groups == count + np.arange(len(unknown)))
        if not kept.any():
            raise InputError(
                "the unknown data has nothing unknown: the test's data has all of its classes or pictures too"
            )
        self.left_out["shared_classes"] = [unknown.classes[label] for label in np.flatnonzero(shared)]
        self.left_out["shared_images"] = int(np.count_nonzero(groups < count))
        return unknown.select(np.flatnonzero(kept))


class FeatureSelection:
    """The same for features. Row i was given as row `rows[i]`, and is of `classes[labels[i]]`."""

    def __init__(
        self, features: ArrayLike, labels: ArrayLike, unknown: Any, test: MetaTest, skip: bool
    ) -> None:
        self.test, self.features, labels = test, as_array(features), as_array(labels)
        if self.features.ndim != 2 or not self.features.size or labels.shape != self.features.shape[:1]:
            raise InputError(
                f"features must be [n, D] and labels [n], not {self.features.shape} and {labels.shape}"
            )
        self.features = self.features.astype(np.float32, copy=False)
        check_finite(self.features)
        self.classes, self.labels = index_labels(
            np.char.decode(labels) if labels.dtype.kind == "S" else labels
        )
        self.rows, self.checksum = np.arange(len(labels)), _checksum(self.features)
        self.record: dict[str, Any] = {"data": None, "split": None, "skipped_classes": []}
        self.record["data_fingerprint"] = digest([self.classes.tolist(), zlib.crc32(self.labels.data)])
        if skip:
            small = _small_classes(np.bincount(self.labels), test.fewest_images(unknown is not None)[0])
            self.record["skipped_classes"] = self.classes[small].tolist()
            self.rows = np.flatnonzero(~small[self.labels])
            self.features, self.labels = self.features[self.rows], self.labels[self.rows]
        self.own = len(self.rows)
        if unknown is not None:
            self._add_unknown(as_array(unknown))

    def sample(self, count: int | None) -> Sampled:
        return _sample(self.test, count, self.labels, self.own, [str(name) for name in self.classes.tolist()])

    def _add_unknown(self, unknown: NDArray[Any]) -> None:
        if unknown.shape[1:] != self.features.shape[1:] or not len(unknown):
            raise InputError(f"unknown_features must be [m, {self.features.shape[1]}], not {unknown.shape}")
        unknown = unknown.astype(np.float32, copy=False)
        check_finite(unknown, lambda rows: [f"row {rows[0]} of unknown_features"])
        self.features = np.concatenate([self.features, unknown])
        self.labels = np.concatenate([self.labels, np.full(len(unknown), len(self.classes))])
        self.rows = np.concatenate([self.rows, np.arange(len(unknown))])
        self.classes = np.array([*self.classes.tolist(), None], object)
        self.checksum = _checksum(self.features)
        self.record["unknown_fingerprint"] = digest([len(unknown)])


def _checksum(features: Floats) -> int:
    """Each row's bits are first summed as integers, which is several times faster than hashing them."""
    return zlib.crc32(features.view(np.uint32).sum(1, dtype=np.uint32))


def _small_classes(sizes: Indices, needed: int) -> NDArray[np.bool_]:
    if sizes.max() < needed:
        raise InputError(
            f"every class is too small: an episode needs {needed:,} different images of a class, and the "
            f"largest has {sizes.max():,}. Use fewer shots or queries"
        )
    return sizes < needed


def _sample(test: MetaTest, count: int | None, labels: Indices, own: int, classes: Sequence[str]) -> Sampled:
    """`Sampled`, with errors that name the options that help. The labels after `own` are the second set's."""
    labels, unknown = labels[:own], labels[own:] if own < len(labels) else None
    options, sizes = test.sampler_options(unknown is not None), np.bincount(labels)
    present, needed = np.flatnonzero(sizes), test.fewest_images(unknown is not None)[0]
    outside = max(options["unknown_classes"], 1) if options["n_unknown"] and unknown is None else 0
    if 0 <= len(present) - test.n_way < outside:
        raise InputError(
            f"too few classes: there are {len(present):,}, and {test.n_way:,} ways plus {outside:,} "
            f"for unknown queries need {test.n_way + outside:,}. "
            f"Use fewer ways{' or --unknown-classes' * (outside > 1)}, test without unknowns "
            "(--protocol closed-set), or take them from other data (--unknown-data)"
        )
    if small := present[_small_classes(sizes[present], needed)].tolist():
        names = some_of([f"{classes[label]!r} has {sizes[label]:,} images" for label in small])
        raise InputError(
            f"class {names}, and {test.n_shot} shots plus the queries need {needed}. {SKIP_ADVICE}"
        )
    return Sampled(test, count, labels, classes, unknown)


def name_of(source: Any) -> str:
    """A path or a model's name as it was given, or else the type of an object."""
    return str(source) if is_path(source) else type(source).__name__


def _open_unknown(data: Any, split: str) -> ImageSet:
    if is_array(data) or (isinstance(data, list) and not is_labelled(data) and all(map(is_one_image, data))):
        return ImageSet.from_arrays(data, np.zeros(len(data), np.int64))
    return open_split(data, split)


def _plain(names: list[str]) -> list[str]:
    """Names as two data sets may spell them. A bare number, which means something else in each, gives ""."""
    words = (re.sub(r"[\s_-]+", "", name.casefold()) for name in names)
    return ["" if word.isdecimal() else word for word in words]


class _Joined(Store):
    """The images of one set, and then those of a second."""

    def __init__(self, first: ImageSet, second: ImageSet) -> None:
        self.sets = first, second
        self.rows_at_once = min(images.store.rows_at_once for images in self.sets)
        self.names = first.names(np.arange(len(first)))
        self.names += [UNKNOWN + name for name in second.names(np.arange(len(second)))]

    def source(self, row: int) -> ImageSource:
        first, second = self.sets
        images, index = (first, row) if row < len(first) else (second, row - len(first))
        return images.store.source(int(images.rows[index]))

    def name(self, row: int, class_name: str) -> str:
        return self.names[row]

    def contents(self, rows: Sequence[int]) -> Iterator[object]:
        return (images.fingerprint() for images in self.sets)


def _joined(first: ImageSet, second: ImageSet) -> ImageSet:
    labels = np.concatenate([first.labels, second.labels + len(first.classes)])
    classes = first.classes + [UNKNOWN + name for name in second.classes]
    return ImageSet(_Joined(first, second), np.arange(len(labels)), labels, classes, first.novel, first.named)


def _start_fingerprint(images: ImageSet) -> Callable[[], str]:
    """Return a function that gives the fingerprint.

    A GPU tests an array of images so fast that checking them one by one would show in its time. So an array
    is checked in large pieces, on a thread that does not need the interpreter's lock for them.
    """
    if not isinstance(store := images.store, Array):
        return images.fingerprint
    step = max(1, _CHECKSUM_BYTES // store.images[0].nbytes)
    pieces = (store.given[rows] for rows in np.split(images.rows, range(step, len(images), step)))
    sums = (
        zlib.crc32(np.ascontiguousarray(part).data) for part in chain([images.labels, images.rows], pieces)
    )
    thread = ThreadPoolExecutor(1)
    result = thread.submit(digest, chain([images.classes], sums)).result
    thread.shutdown(wait=False)
    return result
