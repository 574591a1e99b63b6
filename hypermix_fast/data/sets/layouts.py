"""Working out how a data set on disk is laid out."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from hypermix_fast.common.errors import InputError
from hypermix_fast.data.sets import cifar, lists, pickles
from hypermix_fast.data.sets.folders import class_folders
from hypermix_fast.data.sets.image_set import ImageSet
from hypermix_fast.data.sets.listing import check_link, has_images, list_folder
from hypermix_fast.data.sets.split_names import (
    PLAIN_NAMES,
    by_split,
    check_no_repeated_classes,
    check_no_split_names,
    split_of,
)

WHOLE = "all"

_ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_PICKLES = (".pickle", ".pkl")


@dataclass(frozen=True)
class Layout:
    """A function that opens each split. Data with no splits has the one entry `WHOLE`.

    `disjoint` marks a benchmark whose splits are known to share no class, so they need no comparing.
    """

    splits: dict[str, Callable[[], ImageSet]]
    disjoint: bool = False


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(_ARCHIVES)


def is_data_file(path: Path) -> bool:
    """Whether this names a file that holds or lists many images."""
    return path.name.lower().endswith((*_ARCHIVES, *_PICKLES, *lists.SUFFIXES)) and not path.is_dir()


def unpacked(archive: Path) -> Path:
    from hypermix_fast.data.sets.archives import unpack  # The archive modules are slow to import.

    return unpack(archive)


def find_layout(path: Path) -> Layout:
    if path.is_dir():
        return _with_splits(path) or Layout({WHOLE: partial(_without_splits, path)})
    if not path.is_file():
        raise InputError(f"{path} does not exist")
    if path.name.lower().endswith(_PICKLES):
        return Layout({WHOLE: partial(pickles.open_pickle, path)})
    if path.name.lower().endswith(lists.SUFFIXES):
        return Layout({WHOLE: partial(lists.open_image_list, path)})
    if is_archive(path):
        folder = unpacked(path)
        return _with_splits(folder) or Layout(
            {WHOLE: partial(_without_splits, _only_folder(folder) or folder)}
        )
    raise InputError(f"{path} is not a data set: pass a folder, a zip or tar archive, a pickle or a CSV file")


def _without_splits(root: Path) -> ImageSet:
    images = class_folders(root)
    if images.classes == ["images"]:  # That is no class, if a list beside it has the labels.
        found = list(filter(lists.is_image_list, root.glob("*.[cCtT][sS][vV]")))
        if len(found) > 1:
            raise InputError(f"{root} holds the lists {found[0].name} and {found[1].name}: pass one of them")
        return lists.open_image_list(found[0]) if found else images
    advice = (
        "Arrange the data as train/<class>, val/<class> and test/<class>, or pass one of the folders alone"
    )
    check_no_split_names(root, images.classes, advice)
    check_no_repeated_classes(root, images.classes, advice)
    return images


def _with_splits(root: Path) -> Layout | None:
    files = sorted(path for path in root.iterdir() if not path.name.startswith(".") and path.is_file())
    if cifar.FILES.issubset(path.name for path in files):
        whole = cache(partial(cifar.read_cifar100, root))
        return Layout({name: partial(_cifar_split, whole, name) for name in cifar.SPLITS}, disjoint=True)
    if found := by_split(
        (path.stem, path) for path in (root / "splits" / "bertinetto").glob("*.[tT][xX][tT]")
    ):
        return Layout({name: partial(lists.open_class_list, root, path) for name, path in found.items()})
    if found := _split_folders(root):
        return Layout({name: partial(_folder_split, path) for name, path in found.items()})
    found = by_split((path.stem, path) for path in files if path.suffix.lower() in (".csv", ".tsv"))
    if found and ((root / "images").is_dir() or any(map(lists.is_image_list, found.values()))):
        return Layout({name: partial(lists.open_image_list, path) for name, path in found.items()})
    matches = {path: match for path in files if (match := pickles.FILE_NAME.fullmatch(path.name))}
    if found := by_split((match["split"], path) for path, match in matches.items()):
        disjoint = all(matches[path]["benchmark"] for path in found.values())
        return Layout({name: partial(pickles.open_pickle, path) for name, path in found.items()}, disjoint)
    # Unpacking often adds a folder around a data set. Its splits must not be taken for nested classes.
    inner = _only_folder(root)
    return _with_splits(inner) if inner and not root.resolve().is_relative_to(inner.resolve()) else None


def _cifar_split(whole: Callable[[], ImageSet], split: str) -> ImageSet:
    return cifar.select_split(whole(), split)


def _folder_split(folder: Path) -> ImageSet:
    doubled = _only_folder(folder) == folder / folder.name  # Unpacking train.zip often gives train/train.
    return class_folders(folder.parent, f"{folder.name}/{folder.name}" if doubled else folder.name)


def _split_folders(root: Path) -> dict[str, Path]:
    """A split holds class folders. A train folder that holds only images is a class, as in CIFAR-100."""
    names, files, _ = list_folder(root)
    for name in filter(split_of, files):
        check_link(root / name)
    found = by_split(
        (name, root / name)
        for name in names
        if split_of(name)
        and any(has_images(root / name / inner) for inner in list_folder(root / name).folders)
    )
    if len(found) == 1:
        (split,) = found.values()
        for name in names:
            if name.lower() not in PLAIN_NAMES and has_images(root / name):
                raise InputError(
                    f"{root} holds both the split {split.name!r} and the folder {name!r}: "
                    f"pass {split} alone, or name the splits train, val and test"
                )
    return found


def _only_folder(root: Path) -> Path | None:
    folders, images, _ = list_folder(root)
    return root / folders[0] if len(folders) == 1 and not images else None
