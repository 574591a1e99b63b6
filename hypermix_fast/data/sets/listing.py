"""Finding the image files in a folder."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from hypermix_fast.common.errors import InputError
from hypermix_fast.common.files import StrPath
from hypermix_fast.data.images.formats import IMAGE_START, IMAGE_SUFFIXES, START_BYTES, UNREADABLE_SUFFIXES
from hypermix_fast.data.sets.order import natural_order

_LITTER_FOLDERS = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information"}
# Notes, sidecars, code and models are never opened. Backups and thumbnails repeat another file's picture.
_NEVER_IMAGES = (
    *(".txt", ".md", ".rst", ".html", ".log", ".csv", ".tsv", ".xlsx", ".json", ".jsonl", ".xml", ".yaml"),
    *(".yml", ".toml", ".ini", ".db", ".xmp", ".aae", ".pp3", ".dop", ".mat", ".py", ".ipynb", ".sh", ".pt"),
    *(".pth", ".ckpt", ".safetensors", ".onnx", ".npz", "readme", "license", "zone.identifier", "icon\r"),
    *(".bak", ".orig", "_original", "~", ".thm"),
)
# A download can keep the end of its URL, as in photo.png?w=800.
_FROM_URL = re.compile(f"({'|'.join(map(re.escape, IMAGE_SUFFIXES))})([?&@]|%3f)")


class Listing(NamedTuple):
    """The names in a folder, without litter. `images` includes those that will fail when they are read."""

    folders: list[str]
    images: list[str]
    others: list[str]


def find_images(paths: StrPath | Iterable[StrPath]) -> Iterator[Path]:
    """Yield the files given, and the images under the folders given, in a stable order.

    A path that does not exist, or a folder with no images, is refused before anything is yielded.

    Args:
        paths: A file or a folder, or several.
    """
    given = [Path(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    for path in given:
        if not os.path.lexists(path):
            raise InputError(f"{path} does not exist")
        if path.is_dir() and not has_images(path):
            raise no_images(path)
    return (file for path in given for file in _files(path))


def has_images(folder: Path) -> bool:
    return any(listing.images for _, listing in walk(folder))


def no_images(folder: Path) -> InputError:
    return InputError(f"{folder} holds no images (JPEG, PNG, WebP, BMP, TIFF and the like)")


def check_link(path: Path) -> None:
    if path.is_symlink() and not path.exists():
        raise InputError(f"{path} is a broken link to {path.readlink()}: mend it or remove it")


def list_folder(folder: Path) -> Listing:
    """Only a file whose name does not say what it is gets opened."""
    folders, images, unreadable = [], [], []
    others: list[str] = []
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                name, lower = entry.name, entry.name.lower()
                if name.startswith(".") or name in _LITTER_FOLDERS:
                    continue
                # The entry's own test raises an error for a link to itself, and Path's does not.
                if Path(entry).is_dir() if entry.is_symlink() else entry.is_dir():
                    folders.append(name)
                elif lower.endswith(IMAGE_SUFFIXES):
                    images.append(name)
                elif lower.endswith(UNREADABLE_SUFFIXES):
                    unreadable.append(name)
                elif not lower.endswith(_NEVER_IMAGES):
                    (images if _FROM_URL.search(lower) or _may_be_image(entry) else others).append(name)
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error.strerror}") from error
    if unreadable:
        # A camera can save each shot as both raw and JPEG. The JPEG then stands for the pair.
        readable = set(map(_stem, images))
        images += [name for name in unreadable if _stem(name) not in readable]
    return Listing(sorted(folders, key=natural_order), sorted(images, key=natural_order), others)


def walk(top: Path) -> Iterator[tuple[str, Listing]]:
    """Yield ("relative/path/", listing) for each folder, before the folders in it. Links are followed.

    A link is skipped if it leads to a folder that is also reached another way, so loops do no harm.
    """
    real_top = top.resolve()
    seen = {real_top, *real_top.parents}
    pending = [("", real_top)]
    while pending:
        name, real = pending.pop()
        listing = list_folder(top / name)
        yield name, listing
        children = []
        for child in listing.folders:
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


def _may_be_image(entry: os.DirEntry[str]) -> bool:
    try:
        entry.stat()
        if not entry.is_file():
            return False
        with Path(entry).open("rb", buffering=0) as stream:
            return bool(IMAGE_START.match(stream.read(START_BYTES)))
    except OSError as error:
        # A broken link or a locked file may be a photo, so it is kept, to be named when it is read.
        return isinstance(error, FileNotFoundError | PermissionError)


def _stem(name: str) -> str:
    return name.rpartition(".")[0].lower()


def _files(path: Path) -> Iterable[Path]:
    if not path.is_dir():
        return [path]
    return (path / name / file for name, listing in walk(path) for file in listing.images)
