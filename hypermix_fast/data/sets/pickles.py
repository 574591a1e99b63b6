"""Benchmarks saved as one pickle a split, by MetaOptNet, RFS and learn2learn."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from hypermix_fast.common.errors import InputError
from hypermix_fast.data.sets.image_set import ImageSet
from hypermix_fast.data.sets.stores import Array
from hypermix_fast.data.sets.unpickle import load_pickle

# miniImageNet's train_phase_val and train_phase_test hold more images of the training classes: not splits.
FILE_NAME = re.compile(
    r"(?P<benchmark>CIFAR_FS_|FC100_|mini-imagenet-cache-|miniImageNet_category_split_(train_phase_(?=train))?)?"
    r"(?P<split>.+)\.(pickle|pkl)",
    re.IGNORECASE,
)


def open_pickle(path: Path) -> ImageSet:
    content = load_pickle(path)
    try:
        if {"image_data", "class_dict"} <= content.keys():
            return _by_class(content["image_data"], content["class_dict"])
        if {"data", "labels"} <= content.keys():
            return _by_label(content["data"], content["labels"], content.get("catname2label"))
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(f"cannot use {path}: {error}") from error
    raise InputError(
        f"{path} holds {', '.join(map(str, list(content)[:8])) or 'nothing'}, "
        "and not data with labels, or image_data with class_dict, which are the keys of the known layouts"
    )


def _by_label(images: Any, labels: Any, label_of: dict[str, int] | None) -> ImageSet:
    # A pickle must not name files, and text in place of an image would be opened as a path.
    if not all(isinstance(image, np.ndarray) for image in images):
        raise InputError("its images are not arrays")
    names = {label: name for name, label in label_of.items()} if label_of else None
    return ImageSet.from_arrays(images, labels, names).by_name()


def _by_class(images: Any, rows_of: dict[Any, Any]) -> ImageSet:
    if not isinstance(images, np.ndarray) or not 0 < sum(map(len, rows_of.values())) <= len(images):
        raise InputError("class_dict does not match the array image_data")
    labels = [name for name, rows in rows_of.items() for _ in rows]
    rows = np.array([row for rows in rows_of.values() for row in rows])
    if rows.dtype.kind not in "iu" or rows.min() < 0 or rows.max() >= len(images):
        raise InputError(f"class_dict names rows outside the {len(images):,} of image_data")
    return ImageSet.from_store(Array(images), labels, rows=rows)
