"""Finding image files, and folders of them as classes."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from hypermix_fast.common.errors import InputError
from hypermix_fast.common.files import StrPath
from hypermix_fast.data.sets.image_set import ImageSet
from hypermix_fast.data.sets.order import natural_order
from hypermix_fast.data.sets.stores import Files

# HEIC is listed even with no plug-in to read it, so that such a photo is reported and not skipped.
IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".webp", ".bmp", ".tif", ".tiff", ".gif"),
    *(".ppm", ".pgm", ".pbm", ".jp2", ".avif", ".heic", ".heif", ".jxl"),
)

_LITTER_FOLDERS = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information"}


def find_images(paths: StrPath | Iterable[StrPath]) -> Iterator[Path]:
    """Yield the files given, and the images under the folders given, in a stable order.

    A path that does not exist, or a folder with no images, is refused before anything is yielded.
    """
    given = [Path(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    for path in given:
        if not os.path.lexists(path):
            raise InputError(f"{path} does not exist")
        if path.is_dir() and not has_images(path):
            raise _no_images(path)
    return (file for path in given for file in _files(path))


def open_classes(folder: StrPath) -> ImageSet:
    """Open a support folder. Each folder under it that holds images is a class, whatever its name.

    A folder that holds only images is one class.
    """
    folder = Path(folder)
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder" if folder.exists() else f"{folder} does not exist")
    return class_folders(folder)


def class_folders(root: Path, under: str = "") -> ImageSet:
    """The classes in `root / under`. Their images are named relative to `root`."""
    folder, prefix = root / under, f"{under}/" if under else ""
    found = {name: [f"{prefix}{name}{file}" for file in files] for name, files in walk(folder)}
    if not found:
        raise _no_images(folder)
    if "" in found and len(found) > 1:
        raise InputError(
            f"{root / found[''][0]} lies beside the class folders: move it into one of them, or away"
        )
    return from_files(root, {name[:-1] or folder.resolve().name: files for name, files in found.items()})


def from_files(root: Path, classes: Mapping[str, Sequence[str]]) -> ImageSet:
    """Make a set from each class's files, given relative to `root`. Classes go in order of name."""
    names = sorted(classes, key=natural_order)
    labels = np.repeat(np.arange(len(names)), [len(classes[name]) for name in names])
    return ImageSet.from_store(Files(root, [file for name in names for file in classes[name]]), labels, names)


def has_images(folder: Path) -> bool:
    return next(walk(folder), None) is not None


def list_folder(folder: Path) -> tuple[list[str], list[str]]:
    """The names of the folders and of the image files in `folder`, in order and without litter."""
    folders, images = [], []
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                name = entry.name
                if name.startswith(".") or name in _LITTER_FOLDERS:
                    continue
                # Unlike the entry's own test, Path's takes a link to itself for a broken link.
                if Path(entry).is_dir() if entry.is_symlink() else entry.is_dir():
                    folders.append(name)
                elif name.lower().endswith(IMAGE_SUFFIXES):
                    images.append(name)
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error.strerror}") from error
    return sorted(folders, key=natural_order), sorted(images, key=natural_order)


def walk(top: Path) -> Iterator[tuple[str, list[str]]]:
    """Yield ("relative/path/", image names) for each folder that holds images, following links.

    A link to a folder that holds the link is a loop, and is not followed. Nor is a second way into a folder.
    """
    real_top = top.resolve()
    seen = {real_top, *real_top.parents}
    pending = [("", real_top)]
    while pending:
        name, real = pending.pop()
        folders, images = list_folder(top / name)
        if images:
            yield name, images
        children = []
        for child in folders:
            target = real / child
            if target.is_symlink():
                target = target.resolve()
                # A target inside the tree is found under its own name.
                visible = target.is_relative_to(real_top) and not any(
                    part.startswith(".") for part in target.relative_to(real_top).parts
                )
                if visible or target in real.parents:
                    continue
            if target not in seen:
                seen.add(target)
                children.append((f"{name}{child}/", target))
        pending.extend(reversed(children))


def _files(path: Path) -> Iterable[Path]:
    return (path / name / file for name, files in walk(path) for file in files) if path.is_dir() else [path]


def _no_images(folder: Path) -> InputError:
    return InputError(f"{folder} holds no images (JPEG, PNG, WebP, BMP, TIFF and the like)")
