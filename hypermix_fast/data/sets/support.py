"""A support set, from data of any kind."""

from pathlib import Path
from typing import Any

import numpy as np

from hypermix_fast.common.errors import InputError
from hypermix_fast.data.images.pixels import is_array
from hypermix_fast.data.images.reading import is_one_image, is_path
from hypermix_fast.data.sets.folders import open_classes
from hypermix_fast.data.sets.image_set import ImageSet
from hypermix_fast.data.sets.layouts import is_data_file
from hypermix_fast.data.sets.listing import has_images
from hypermix_fast.data.sets.queries import each_image, is_labelled
from hypermix_fast.data.sets.split_names import check_no_split_names
from hypermix_fast.data.sets.splits import layout_of


def open_support(support: Any, labels: Any = None) -> ImageSet:
    """Open the labelled images that a classifier learns from.

    Args:
        support: Without `labels`: class folders, an archive of them, a CSV list, a pickle, an `ImageSet`, an
            `(images, labels)` pair or a Dataset of `(image, label)`. With `labels`: one image or many.
        labels: One label for each image, or one label for all of them.
    """
    if labels is not None:
        if isinstance(support, ImageSet):
            raise InputError("an ImageSet has its own labels")
        sources = list(each_image(support))
        if is_array(labels) and not labels.shape:
            labels = labels.item()
        return ImageSet.from_arrays(sources, [labels] * len(sources) if np.isscalar(labels) else labels)
    # A folder with no images may hold pickles, and one with only `images` may have a list of their labels.
    if is_path(support) and (folder := Path(support).expanduser()).is_dir() and has_images(folder):
        images = open_classes(folder)
        check_no_split_names(folder, images.classes, "Pass the one that holds the support images")
        if images.classes != ["images"]:
            return images
    if _has_no_labels(support):
        raise InputError("give the images' labels, or a folder that has a folder for each class")
    splits = layout_of(support).splits
    if len(splits) > 1:
        raise InputError(
            f"the support data has the splits {' and '.join(splits)}: "
            "choose one, as with hypermix_fast.data.open_split(data, split)"
        )
    return next(iter(splits.values()))()


def _has_no_labels(support: Any) -> bool:
    if is_path(support):
        return Path(support).is_file() and not is_data_file(Path(support))
    if isinstance(support, list | tuple):
        # A batch of grey images with a column of labels has the shapes of two images.
        return (
            bool(support)
            and all(map(is_one_image, support))
            and not (is_array(support[0]) and is_labelled(support))
        )
    return is_array(support) or is_one_image(support)
