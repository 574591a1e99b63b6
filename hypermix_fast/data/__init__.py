"""Images and data sets, as numpy arrays. Nothing here imports torch."""

from hypermix_fast.data.batches import Failure, ImageBatch, read_images, stream_images
from hypermix_fast.data.folders import find_images, open_classes
from hypermix_fast.data.image_set import ImageSet
from hypermix_fast.data.images import RESIZE_RULE, ImageSource, read_image
from hypermix_fast.data.splits import DataSource, open_split, open_training
from hypermix_fast.data.synthetic import synthetic_images, write_class_folders

__all__ = [
    "RESIZE_RULE",
    "DataSource",
    "Failure",
    "ImageBatch",
    "ImageSet",
    "ImageSource",
    "find_images",
    "open_classes",
    "open_split",
    "open_training",
    "read_image",
    "read_images",
    "stream_images",
    "synthetic_images",
    "write_class_folders",
]
