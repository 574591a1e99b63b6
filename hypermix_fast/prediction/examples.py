"""Users' labelled images, embedded and hashed, and which of them show the same picture."""

import hashlib
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from hypermix_fast.common.arrays import Floats, as_array, check_finite
from hypermix_fast.common.errors import InputError
from hypermix_fast.data import ImageSet
from hypermix_fast.data.episodes import Indices
from hypermix_fast.data.images.identity import (
    Hashes,
    find_among,
    group_copies,
    has_fixed_camera,
    hash_pictures,
    hashes_from_text,
)
from hypermix_fast.data.images.reading import is_path
from hypermix_fast.engines.embedding import embed_and_hash
from hypermix_fast.engines.protocol import Engine
from hypermix_fast.engines.support import Mask

UNKNOWN = "unknown"  # the one class of the negatives
_ROUNDING = 1e-4  # From batch to batch, an image's features move by less than this share of their length.


@dataclass(frozen=True, eq=False)
class Examples:
    """Features [n, D] and labels [n] into `classes`. A name is a file's absolute path, or else class/row."""

    features: Floats
    labels: Indices
    classes: list[str]
    names: list[str]
    hashes: Hashes

    @cached_property
    def pictures(self) -> Indices:
        """For each row, the first row of its class that is a copy of it or a shot of the same burst."""
        # Rows that came as features have stand-in hashes, whose views are all equal. They need no search.
        if np.array_equal(self.hashes[:, 0], self.hashes[:, -1]):
            groups = _group_identical(self.features, self.hashes[:, 0])
        else:
            groups = group_copies(self.hashes, self.labels)
        # Where a match spans two classes, as with a fixed camera, the hash is too coarse for these pictures.
        coarse = np.flatnonzero(np.isin(groups, groups[self.labels != self.labels[groups]]))
        groups[coarse] = coarse[_group_identical(self.features[coarse], self.hashes[coarse])]
        pairs = groups * len(self.classes) + self.labels
        _, first, inverse = np.unique(pairs, return_index=True, return_inverse=True)
        return np.asarray(first[inverse])

    @cached_property
    def distinct(self) -> Indices:
        """The rows that count: one for each picture. Of several files, the largest has lost the least."""
        sizes = np.zeros(len(self.names))
        for row in np.flatnonzero(np.bincount(self.pictures)[self.pictures] > 1):
            with suppress(OSError, ValueError):  # Only a file's name is absolute, and the file may be gone.
                sizes[row] = (path := Path(self.names[row])).is_absolute() and path.stat().st_size
        order = np.argsort(-sizes, kind="stable")
        return np.sort(order[np.unique(self.pictures[order], return_index=True)[1]])

    def seen_by(self, engine: Engine) -> Mask:
        """The rows whose picture the model trained on."""
        trained = hashes_from_text(engine.history.get("training_images", ""))
        return np.isin(self.pictures, self.pictures[find_among(self.hashes[:, :1], trained, self.labels)])

    def identical_to(self, others: "Examples") -> Mask:
        """The rows that have the very pixels of one of `others`."""
        count = len(others.features)
        features = _stacked(others.features, self.features)
        return _group_identical(features, np.concatenate([others.hashes, self.hashes]))[count:] < count

    def copies_of(self, others: "Examples") -> Mask:
        """The rows that show one of `others`, perhaps re-encoded or resized."""
        return self._matching(others, views=1) | self.identical_to(others)

    def bursts_of(self, others: "Examples") -> Mask:
        """The rows that are nearly the same shot as one of `others`."""
        return self._matching(others, views=None)

    def _matching(self, others: "Examples", views: int | None) -> Mask:
        """These rows may have no classes, so those of `others` show whether the camera is fixed."""
        hashes, count = np.concatenate([others.hashes, self.hashes])[:, :views], len(others.hashes)
        labels = np.concatenate([others.labels, np.full(len(self.labels), -1)])
        return group_copies(hashes, labels)[count:] < count

    def disputed(self) -> list[tuple[int, int]]:
        """(row, earlier row) for each image that seems to be a copy of one in another class."""
        return self._across_classes(group_copies(self.hashes[:, :1], self.labels))

    def check_labels(self) -> None:
        """Refuse an image that is in two classes."""
        for pair in self._across_classes(_group_identical(self.features, self.hashes)):
            second, first = (f"{self.names[row]} (class {self.classes[self.labels[row]]})" for row in pair)
            raise InputError(f"{first} and {second} are the same picture: keep it in one class only")

    def joined(self, more: "Examples") -> "Examples":
        """Add `more` at the end. A picture that it puts in another class leaves its old one."""
        numbers = {name: label for label, name in enumerate(dict.fromkeys(self.classes + more.classes))}
        labels = np.array([numbers[name] for name in more.classes])[more.labels]
        both = Examples(
            _stacked(self.features, more.features),
            np.concatenate([self.labels, labels]),
            list(numbers),
            self.names + more.names,
            np.concatenate([self.hashes, more.hashes]),
        )
        count, moved = len(self.names), np.zeros(len(self.names), bool)
        same = [_group_identical(both.features, both.hashes)]
        if not has_fixed_camera(both.hashes, both.labels):
            copies = group_copies(both.hashes[:, :1])
            # A match with many old images is one class under a fixed camera, and not a copy.
            crowded = np.bincount(copies[:count], minlength=len(copies))[copies] > 2
            same.append(np.where(crowded, np.arange(len(copies)), copies))
        for groups in same:
            pairs = groups * len(numbers) + both.labels
            moved |= np.isin(groups[:count], groups[count:]) & ~np.isin(pairs[:count], pairs[count:])
        return both.without(np.flatnonzero(moved))

    def without(self, rows: Indices) -> "Examples":
        """Remove these rows, and any class that they leave empty."""
        rest = np.delete(np.arange(len(self.names)), rows)
        if not len(rest):
            raise InputError("that would leave the classifier with no support image")
        kept, labels = np.unique(self.labels[rest], return_inverse=True)
        classes, names = [self.classes[label] for label in kept], [self.names[row] for row in rest]
        return Examples(self.features[rest], labels, classes, names, self.hashes[rest])

    def _across_classes(self, groups: Indices) -> list[tuple[int, int]]:
        return [(int(row), int(groups[row])) for row in np.flatnonzero(self.labels != self.labels[groups])]


def embed_examples(engine: Engine, images: ImageSet, progress: bool) -> Examples:
    names = [
        str(Path(source).absolute()) if is_path(source) else name
        for source, name in zip(images.sources(), images.names(np.arange(len(images))), strict=True)
    ]
    features, hashes = embed_and_hash(engine, images, progress=progress, bursts=True, early=True)
    return Examples(features, images.labels, list(images.classes), names, hashes)


def examples_of_features(engine: Engine, features: Any, labels: Any) -> Examples:
    """Features with a label each, or one label for all, in order of class."""
    features = checked_features(features, (engine.dim, engine.dim + engine.early_dim))
    rows = ImageSet.from_arrays(
        range(len(features)), [labels] * len(features) if np.isscalar(labels) else labels
    )
    features = features[rows.rows]
    names = rows.names(np.arange(len(rows)))
    return Examples(features, rows.labels, list(rows.classes), names, hashes_of_features(features))


def checked_features(features: Any, widths: Collection[int]) -> Floats:
    array = as_array(features)
    if array.ndim != 2 or array.shape[1] not in widths or array.dtype.kind not in "fiub":
        shapes = " or ".join(f"[n, {width}]" for width in sorted(set(widths)))
        raise InputError(f"features must be numbers {shapes}, as embed gives them, not {list(array.shape)}")
    check_finite(array := array.astype(np.float32, copy=False))
    return array


def hashes_of_features(features: Floats) -> Hashes:
    """Stand-ins for hashes where there are no pixels. They match only where the features are equal."""
    _, views, width = hash_pictures(np.zeros((0, 1, 1, 3), np.uint8), bursts=True).shape
    digests = b"".join(hashlib.shake_128(row.tobytes()).digest(width) for row in features)
    return np.frombuffer(digests, np.uint8).reshape(-1, 1, width).repeat(views, 1)


def _stacked(first: Floats, second: Floats) -> Floats:
    """Early features are dropped unless both have them."""
    width = min(first.shape[1], second.shape[1])
    return np.concatenate([first[:, :width], second[:, :width]])


def _group_identical(features: Floats, hashes: Hashes) -> Indices:
    """For each row, the first row with the very same pixels: the same hash bits, or features up to rounding.

    Either test alone would miss some. Format-1 rows have no real hashes, and fp16 features round too much.
    """
    first: dict[bytes, int] = {}
    groups = np.array([first.setdefault(bits.tobytes(), row) for row, bits in enumerate(hashes)], np.int64)
    limits = _ROUNDING * np.linalg.norm(features, axis=1)
    # Sorted along a direction, equal rows are neighbours. A second direction catches any split by a third.
    for frequency in (1, 2):
        order = np.argsort(features @ np.cos(frequency * np.arange(features.shape[1])), kind="stable")
        apart = np.linalg.norm(np.diff(features[order], axis=0), axis=1) > limits[order[1:]]
        starts = np.append(True, apart)[: len(order)]
        groups[order] = np.minimum.reduceat(groups[order], np.flatnonzero(starts))[np.cumsum(starts) - 1]
    return groups
