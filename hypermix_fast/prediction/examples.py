"""Users' labelled images, embedded and named."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hypermix_fast.common.arrays import Floats
from hypermix_fast.common.errors import InputError
from hypermix_fast.data import ImageSet, open_classes
from hypermix_fast.data.episodes import Indices
from hypermix_fast.data.images.reading import is_path
from hypermix_fast.engines.engine import Engine, embed_images
from hypermix_fast.prediction.queries import each_image

MAX_IMAGES_TIMES_CLASSES = 200_000_000  # The head takes the labels as one dense matrix.


@dataclass(frozen=True, eq=False)
class Examples:
    """Features [n, D] and labels [n] into `classes`. A name is a file's absolute path, or else class/row."""

    features: Floats
    labels: Indices
    classes: list[str]
    names: list[str]

    def joined(self, more: "Examples") -> "Examples":
        """Old rows and classes keep their numbers."""
        numbers = {name: label for label, name in enumerate(dict.fromkeys(self.classes + more.classes))}
        _check_size(len(self.names) + len(more.names), len(numbers))
        labels = np.array([numbers[name] for name in more.classes])[more.labels]
        return Examples(
            np.concatenate([self.features, more.features]),
            np.concatenate([self.labels, labels]),
            list(numbers),
            self.names + more.names,
        )

    def without(self, rows: Indices) -> "Examples":
        """A class goes with its last image."""
        rest = np.delete(np.arange(len(self.names)), rows)
        if not len(rest):
            raise InputError("that would leave the classifier with no support image")
        kept, labels = np.unique(self.labels[rest], return_inverse=True)
        classes = [self.classes[label] for label in kept]
        return Examples(self.features[rest], labels, classes, [self.names[row] for row in rest])


def open_support(support: Any, labels: Any = None) -> ImageSet:
    """Class folders, an ImageSet, images with a label each, or images with one class name for all."""
    if isinstance(support, ImageSet) or (labels is None and is_path(support)):
        if labels is not None:
            raise InputError("an ImageSet has its own labels")
        images = support if isinstance(support, ImageSet) else open_classes(support)
    elif labels is None:
        raise InputError("give the images' labels, or a folder that has a folder for each class")
    else:
        sources = list(each_image(support))
        images = ImageSet.from_arrays(sources, [labels] * len(sources) if np.isscalar(labels) else labels)
    _check_size(len(images), len(images.classes))
    return images


def embed_examples(engine: Engine, images: ImageSet, progress: bool) -> Examples:
    sources = map(images.store.source, images.rows.tolist())
    names = [
        str(Path(source).absolute()) if is_path(source) else name
        for source, name in zip(sources, images.names(np.arange(len(images))), strict=True)
    ]
    return Examples(
        embed_images(engine, images, progress=progress), images.labels, list(images.classes), names
    )


def _check_size(images: int, classes: int) -> None:
    if images * classes > MAX_IMAGES_TIMES_CLASSES:
        raise InputError(
            f"{images:,} support images times {classes:,} classes is past the limit of "
            f"{MAX_IMAGES_TIMES_CLASSES:,}: use fewer images a class"
        )
