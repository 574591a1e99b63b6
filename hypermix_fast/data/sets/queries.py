"""Unlabelled images, one by one, from data of any kind."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from hypermix_fast.common.errors import InputError
from hypermix_fast.data.images.pixels import check_not_features, is_array
from hypermix_fast.data.images.reading import ImageSource, is_one_image, is_path
from hypermix_fast.data.sets.datasets import is_dataset
from hypermix_fast.data.sets.folders import find_images
from hypermix_fast.data.sets.image_set import ImageSet
from hypermix_fast.data.sets.layouts import is_data_file
from hypermix_fast.data.sets.splits import open_split


def each_image(images: Any) -> Iterable[ImageSource]:
    """Give the images of any kind of data in order, for `stream_images` or `read_images`. Labels are ignored.

    Args:
        images: One image, or a folder, an archive, a CSV list, a pickle, an array of images, an `ImageSet`,
            an `(images, labels)` pair, a Dataset, a DataLoader, or any iterable of images and folders.
    """
    if is_path(images):
        return _under(images) if is_data_file(Path(images)) else find_images(images)
    if is_array(images):
        check_not_features(images)
    if is_one_image(images):
        return [images]
    if is_array(images) and len(images.shape) > 1:
        return images  # type: ignore[no-any-return]
    if isinstance(images, ImageSet):
        return images.sources()
    if isinstance(images, Mapping):
        return each_image(open_split(images))
    if _is_labelled(images) and not is_one_image(images[0]) and not _is_labelled(images[0]):
        return each_image(images[0])
    # A Dataset need not raise IndexError at its end, so its length says where to stop.
    items = (images[row] for row in range(len(images))) if is_dataset(images) else images
    if not isinstance(items, Iterable):
        raise InputError(f"expected images, paths or a folder, not {type(images).__name__}")
    sources = (source for item in items for source in _in_item(item))
    # A list is decoded in parallel, which the images of a generator cannot be.
    return list(sources) if isinstance(images, list | tuple) else sources


def _in_item(item: Any) -> Iterable[ImageSource]:
    """The images that one item of an iterable stands for. A bad item is kept, to be named when it is read."""
    if _is_labelled(item):
        item = item[0]
    if is_path(item) and (Path(item).is_dir() or is_data_file(Path(item))):
        return each_image(item)
    return item if is_array(item) and len(item.shape) == 4 else [item]  # type: ignore[no-any-return]


def _is_labelled(item: Any) -> bool:
    """Whether this is (image, label) or (images, labels), and not two images."""
    if not isinstance(item, tuple | list) or len(item) != 2:
        return False
    label = item[1]
    if isinstance(label, tuple | list) and label:
        label = label[0]
    if is_array(label):
        return len(label.shape) < 2 or tuple(label.shape[1:]) == (1,)
    return isinstance(label, int | float) or (isinstance(label, str) and not Path(label).exists())


def _under(file: Any) -> Iterator[ImageSource]:
    return iter(open_split(file).sources())
