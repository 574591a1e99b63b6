"""Unlabelled images, one by one, from data of any kind."""

import os
from collections.abc import Iterable, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from hypermix_fast.common.errors import InputError
from hypermix_fast.data.images.pixels import check_not_features, is_array
from hypermix_fast.data.images.reading import ImageSource, is_one_image, is_path
from hypermix_fast.data.sets import lists
from hypermix_fast.data.sets.datasets import as_pair, is_dataset
from hypermix_fast.data.sets.image_set import ImageSet
from hypermix_fast.data.sets.layouts import find_layout, is_archive, is_data_file, unpacked
from hypermix_fast.data.sets.listing import find_images, has_images
from hypermix_fast.data.sets.splits import layout_of


def each_image(images: Any) -> Iterable[ImageSource]:
    """Give the images of any kind of data in order, for `stream_images` or `read_images`. Labels are ignored.

    Args:
        images: One image, or a folder, an archive, a CSV list, a pickle, an array of images, an `ImageSet`,
            an `(images, labels)` pair, a Dataset, a DataLoader, or any iterable of images and folders.
    """
    if is_path(images):
        return _at_path(Path(images).expanduser())
    if is_array(images):
        check_not_features(images)
    if is_one_image(images):
        return [images]
    if is_array(images) and len(images.shape) > 1:
        return images  # type: ignore[no-any-return]
    if isinstance(images, ImageSet):
        return images.sources()
    if isinstance(images, Mapping):
        return chain.from_iterable(each_image(split()) for split in layout_of(images).splits.values())
    if is_labelled(images) and not is_one_image(images[0]) and not is_labelled(images[0]):
        return each_image(images[0])
    # A Dataset need not raise IndexError at its end, so its length says where to stop.
    items = (images[row] for row in range(len(images))) if is_dataset(images) else images
    if not isinstance(items, Iterable):
        raise InputError(f"expected images, paths or a folder, not {type(images).__name__}")
    sources = (source for item in items for source in _in_item(item))
    # A list is decoded in parallel, which the images of a generator cannot be.
    return list(sources) if isinstance(images, list | tuple) else sources


def _at_path(path: Path) -> Iterable[ImageSource]:
    if path.is_file() and path.name.lower().endswith(lists.SUFFIXES):
        return lists.listed_files(path)
    if path.is_file() and is_archive(path):
        path = unpacked(path)
    # Images that are not files of their own are in a pickle, or in a folder of pickles.
    if is_data_file(path) or (path.is_dir() and not has_images(path)):
        return [source for split in find_layout(path).splits.values() for source in split().sources()]
    return find_images(path)


def _in_item(item: Any) -> Iterable[ImageSource]:
    """The images that one item of an iterable stands for. A bad item is kept, to be named when it is read."""
    if is_labelled(item := as_pair(item)) or (isinstance(item, tuple | list) and len(item) == 1):
        item = item[0]
    if is_path(item) and Path(item).is_dir():
        return find_images(item)
    if is_array(item):
        check_not_features(item)
    return item if is_array(item) and len(item.shape) == 4 else [item]


def is_labelled(item: Any) -> bool:
    """Whether this starts as (image, label) or (images, labels) does, and is not several images."""
    if not isinstance(item, tuple | list) or len(item) < 2:
        return False
    label = item[1]
    if isinstance(label, tuple | list) and label:
        label = label[0]
    if is_array(label):
        return len(label.shape) < 2 or tuple(label.shape[1:]) == (1,)
    if isinstance(label, str):
        return not lists.is_image_name(label) and not os.path.isfile(label)  # noqa: PTH113
    return isinstance(label, int | float)
