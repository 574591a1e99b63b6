"""A torch Dataset, or anything else that gives (image, label) pairs, as an image set."""

import threading
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from PIL import Image

from hypermix_fast.common.arrays import as_array
from hypermix_fast.common.errors import InputError
from hypermix_fast.data.images.pixels import is_array
from hypermix_fast.data.images.reading import ImageSource, snapshot
from hypermix_fast.data.sets.image_set import ImageSet
from hypermix_fast.data.sets.labels import checked_labels
from hypermix_fast.data.sets.order import spread
from hypermix_fast.data.sets.stores import Items

# A Dataset may share a file handle or a buffer with its subsets, so one thread at a time reads any of them.
_READING = threading.RLock()


def is_dataset(data: Any) -> bool:
    """Whether the items can only be fetched by row number, as those of a torch Dataset are."""
    return _is_indexed(data) and not hasattr(data, "__iter__")


def as_pair(item: Any) -> Any:
    """Hugging Face's data sets give {"image": ..., "label": ...} in place of a pair."""
    if not isinstance(item, Mapping):
        return item
    keys = (next((key for key in names if key in item), None) for names in (("image", "img"), ("label",)))
    return tuple(item[key] for key in keys if key) or item


def from_dataset(dataset: Any) -> ImageSet:
    # A DataLoader has a length, and an IterableDataset inherits a __getitem__ that only raises.
    streams = any(kind.__name__ == "IterableDataset" for kind in type(dataset).__mro__)
    if streams or not _is_indexed(dataset):
        return _from_stream(dataset)
    if not len(dataset):
        raise InputError("the data set is empty")
    labels = _listed_labels(dataset)
    if labels is None:
        labels = [_label(_pair(dataset[row])[1]) for row in range(len(dataset))]

    def image(row: int) -> ImageSource:
        with _READING:
            return snapshot(_pair(dataset[row])[0])

    _warn_if_random(image, len(dataset))
    return ImageSet.from_store(Items(image), labels, _names(dataset, labels))


def _from_stream(items: Any) -> ImageSet:
    """Items that come only in order, singly or in batches, are all kept in memory."""
    if not isinstance(items, Iterable):
        raise InputError(
            "data must be a path, an ImageSet, an (images, labels) pair, a Dataset "
            f"or a mapping of splits, not {type(items).__name__}"
        )
    images: list[ImageSource] = []
    labels: list[Any] = []
    for image, label, *_ in map(_pair, items):
        batch = is_array(image) and len(image.shape) == 4
        images += map(snapshot, image if batch else [image])
        labels += map(_label, label if batch else [label])
    return ImageSet.from_arrays(images, labels, _names(getattr(items, "dataset", items), labels))


def _is_indexed(data: Any) -> bool:
    return hasattr(data, "__len__") and hasattr(data, "__getitem__")


def _pair(item: Any) -> Any:
    if not isinstance(pair := as_pair(item), tuple | list) or len(pair) < 2:
        raise InputError(f"a data set must give (image, label) pairs, not {type(item).__name__}")
    return pair


def _label(label: Any) -> Any:
    return as_array(label).tolist() if is_array(label) else label


def _warn_if_random(image: Callable[[int], ImageSource], rows: int) -> None:
    """Augmentation cannot be turned off from here, and it makes a run differ from the last."""
    for row in spread(range(rows), 8):
        first, second = image(row), image(row)
        if _is_decoded(first) and as_array(first).tobytes() != as_array(second).tobytes():
            warnings.warn(
                "the Dataset gives different pixels each time that an image is read, so results will not "
                "repeat and training cannot resume. Leave random transforms out: training adds its own",
                stacklevel=1,
            )
            return


def _is_decoded(image: ImageSource) -> bool:
    return is_array(image) or (isinstance(image, Image.Image) and not getattr(image, "fp", None))


def _listed_labels(dataset: Any) -> Any:
    """The labels as torchvision and easyfsl list them, which saves decoding every image to learn them."""
    if getattr(dataset, "target_transform", None):
        return None
    for attribute in ("targets", "labels"):
        labels = getattr(dataset, attribute, None)
        if labels is not None and hasattr(labels, "__len__") and len(labels) == len(dataset):
            rows = spread(range(len(dataset)), 16)
            if all(_label(labels[row]) == _label(_pair(dataset[row])[1]) for row in rows):
                return labels
    return None


def _names(dataset: Any, labels: Any) -> Any:
    while hasattr(dataset, "indices") and hasattr(dataset, "dataset"):  # A Subset keeps its parent's labels.
        dataset = dataset.dataset
    names = getattr(dataset, "classes", getattr(dataset, "class_names", None))
    if getattr(dataset, "target_transform", None) or not isinstance(names, list | tuple) or not len(labels):
        return None
    numbers = checked_labels(labels)
    return names if numbers.dtype.kind != "U" and numbers.max() < len(names) else None
