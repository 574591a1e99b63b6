"""Folders of images as classes."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from hypermix_fast.common.errors import InputError
from hypermix_fast.common.files import StrPath
from hypermix_fast.data.images.formats import UNREADABLE_SUFFIXES
from hypermix_fast.data.sets.image_set import ImageSet
from hypermix_fast.data.sets.listing import Listing, check_link, no_images, walk
from hypermix_fast.data.sets.order import natural_order
from hypermix_fast.data.sets.stores import Files


def open_classes(folder: StrPath) -> ImageSet:
    """Open a folder without looking for splits. Each folder in it that holds images is a class.

    Args:
        folder: A folder of class folders. If it holds only images, it is one class itself.
    """
    folder = Path(folder).expanduser()
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder" if folder.exists() else f"{folder} does not exist")
    return class_folders(folder)


def class_folders(root: Path, under: str = "") -> ImageSet:
    """The classes in `root / under`. Their images are named relative to `root`."""
    folder, prefix = root / under, f"{under}/" if under else ""
    listings = dict(walk(folder))
    found = {name: listing.images for name, listing in listings.items() if listing.images}
    if not found:
        raise no_images(folder)
    _check_no_class_is_lost(folder, listings)
    if "" in found and len(found) > 1:
        raise InputError(
            f"{folder / found[''][0]} lies beside the class folders: move it into one of them, or away"
        )
    classes = {
        name[:-1] or folder.resolve().name: [f"{prefix}{name}{file}" for file in files]
        for name, files in found.items()
    }
    return from_files(root, classes)


def from_files(root: Path, classes: Mapping[str, Sequence[str]]) -> ImageSet:
    """Make a set from each class's files, given relative to `root`. Classes go in order of name."""
    names = sorted(classes, key=natural_order)
    labels = np.repeat(np.arange(len(names)), [len(classes[name]) for name in names])
    return ImageSet.from_store(Files(root, [file for name in names for file in classes[name]]), labels, names)


def _check_no_class_is_lost(top: Path, listings: dict[str, Listing]) -> None:
    """Name each folder or link that stands where a class would, and gives no readable image."""
    classes = {name for name, listing in listings.items() if listing.images}
    above = {parent for name in classes for parent in _parents(name)}
    empty = []
    for name, (_, images, others) in listings.items():
        if name in above:
            for file in images:
                check_link(top / name / file)
        elif images:
            if all(file.lower().endswith(UNREADABLE_SUFFIXES) for file in images):
                raise _lost(top / name, images[0])
        elif classes.isdisjoint(parents := _parents(name)):  # A folder inside a class is that class's own.
            if others:
                raise _lost(top / name, min(others))
            if parents[-1] in above:
                empty.append(name[:-1])
    if empty:
        listed = ", ".join(map(repr, empty[:10])) + (" and more" if len(empty) > 10 else "")
        warnings.warn(
            f"these folders in {top} hold no images, so they are not classes: {listed}", stacklevel=1
        )


def _parents(name: str) -> list[str]:
    """The folders above "a/b/c/" are "", "a/" and "a/b/"."""
    parts = name.split("/")[:-1]
    return ["".join(f"{part}/" for part in parts[:count]) for count in range(len(parts))]


def _lost(folder: Path, example: str) -> InputError:
    return InputError(
        f"{folder} holds files such as {example}, but no image that can be read. "
        "If it is a class, save its pictures as JPEG or PNG. If not, move it away"
    )
