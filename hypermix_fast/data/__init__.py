"""Images and data sets, as numpy arrays. Nothing here imports torch."""

from hypermix_fast.data.images.batches import ImageBatch, read_images, stream_images
from hypermix_fast.data.images.failures import Failure
from hypermix_fast.data.images.reading import ImageSource, read_image
from hypermix_fast.data.images.resizing import RESIZE_RULE, Resize
from hypermix_fast.data.sets.folders import open_classes
from hypermix_fast.data.sets.image_set import ImageSet
from hypermix_fast.data.sets.listing import find_images
from hypermix_fast.data.sets.queries import each_image
from hypermix_fast.data.sets.splits import DataSource, open_split, open_training
from hypermix_fast.data.sets.support import open_support
from hypermix_fast.data.sets.synthetic import synthetic_images, write_class_folders

__all__ = [
    "RESIZE_RULE",
    "DataSource",
    "Failure",
    "ImageBatch",
    "ImageSet",
    "ImageSource",
    "Resize",
    "each_image",
    "find_images",
    "open_classes",
    "open_split",
    "open_support",
    "open_training",
    "read_image",
    "read_images",
    "stream_images",
    "synthetic_images",
    "write_class_folders",
]
