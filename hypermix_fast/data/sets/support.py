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
from hypermix_fast.data.sets.splits import open_split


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
    if is_path(support):
        return open_split(support) if is_data_file(Path(support)) else open_classes(support)
    if is_array(support) or is_one_image(support):
        raise InputError("give the images' labels, or a folder that has a folder for each class")
    return open_split(support)
