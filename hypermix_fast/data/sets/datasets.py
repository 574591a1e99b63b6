"""A torch Dataset, or anything else that gives (image, label) by index, as an image set."""

from typing import Any

from hypermix_fast.common.arrays import as_array
from hypermix_fast.common.errors import InputError
from hypermix_fast.data.sets.image_set import ImageSet
from hypermix_fast.data.sets.order import spread
from hypermix_fast.data.sets.stores import Items


def is_dataset(data: Any) -> bool:
    """Whether items are fetched by row number. A DataLoader is not such, nor a table or an array."""
    indexed = hasattr(data, "__len__") and hasattr(data, "__getitem__")
    return indexed and not hasattr(data, "__iter__")


def from_dataset(dataset: Any) -> ImageSet:
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise InputError(
            "data must be a path, an ImageSet, an (images, labels) pair, a Dataset with a length "
            f"or a mapping of splits, not {type(dataset).__name__}"
        )
    if not len(dataset):
        raise InputError("the data set is empty")
    labels = _listed_labels(dataset)
    if labels is None:
        labels = [_item(dataset, row)[1] for row in range(len(dataset))]
    return ImageSet.from_store(Items(lambda row: _item(dataset, row)[0]), labels, _names(dataset, labels))


def _item(dataset: Any, row: int) -> Any:
    item = dataset[row]
    if not isinstance(item, tuple | list) or len(item) < 2:
        raise InputError(f"a data set must give (image, label) pairs, not {type(item).__name__}")
    return item


def _listed_labels(dataset: Any) -> Any:
    """The labels as torchvision and easyfsl list them, which saves decoding every image to learn them."""
    if getattr(dataset, "target_transform", None):
        return None
    for attribute in ("targets", "labels"):
        labels = getattr(dataset, attribute, None)
        if labels is not None and hasattr(labels, "__len__") and len(labels) == len(dataset):
            rows = spread(range(len(dataset)), 16)
            if all(
                as_array(labels[row]).tolist() == as_array(_item(dataset, row)[1]).tolist() for row in rows
            ):
                return labels
    return None


def _names(dataset: Any, labels: Any) -> Any:
    while hasattr(dataset, "indices") and hasattr(dataset, "dataset"):  # A Subset keeps its parent's labels.
        dataset = dataset.dataset
    if getattr(dataset, "target_transform", None) or isinstance(labels[0], str):
        return None
    names = getattr(dataset, "classes", getattr(dataset, "class_names", None))
    return names if isinstance(names, list | tuple) and int(max(labels)) < len(names) else None
