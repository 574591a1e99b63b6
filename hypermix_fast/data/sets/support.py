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
from hypermix_fast.data.sets.queries import each_image
from hypermix_fast.data.sets.split_names import check_no_split_names
from hypermix_fast.data.sets.splits import layout_of

_NEEDS_LABELS = "give the images' labels, or a folder that has a folder for each class"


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
        return ImageSet.from_arrays(sources, [labels] * len(sources) if np.isscalar(labels) else labels)
    if is_path(support) and not is_data_file(folder := Path(support)):
        images = open_classes(folder)
        check_no_split_names(folder, images.classes, "Pass the one that holds the support images")
        return images
    if not is_path(support) and (is_array(support) or is_one_image(support)):
        raise InputError(_NEEDS_LABELS)
    if isinstance(support, list | tuple) and support and all(map(is_one_image, support)):
        raise InputError(_NEEDS_LABELS)
    splits = layout_of(support).splits
    if len(splits) > 1:
        raise InputError(
            f"the support data has the splits {' and '.join(splits)}: "
            "choose one, as with hypermix_fast.data.open_split(data, split)"
        )
    return next(iter(splits.values()))()
