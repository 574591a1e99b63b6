"""Telling from a path how a data set is laid out."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from hypermix_fast.common.errors import InputError
from hypermix_fast.data.sets import cifar, lists, pickles
from hypermix_fast.data.sets.folders import class_folders, has_images, list_folder
from hypermix_fast.data.sets.image_set import ImageSet

WHOLE = "all"
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}

_ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")


@dataclass(frozen=True)
class Layout:
    """How to open each split, or the one entry `WHOLE`. `disjoint` splits are known to share no class."""

    splits: dict[str, Callable[[], ImageSet]]
    disjoint: bool = False


def is_data_file(path: Path) -> bool:
    """Whether this names a file that holds or lists many images."""
    return path.name.lower().endswith((*_ARCHIVES, ".pickle", ".pkl", ".csv")) and not path.is_dir()


def find_layout(path: Path) -> Layout:
    if path.is_dir():
        return _with_splits(path) or Layout({WHOLE: partial(class_folders, path)})
    if not path.is_file():
        raise InputError(f"{path} does not exist")
    name = path.name.lower()
    if name.endswith((".pickle", ".pkl")):
        return Layout({WHOLE: partial(pickles.open_pickle, path)})
    if name.endswith(".csv"):
        return Layout({WHOLE: partial(lists.open_image_list, path)})
    if name.endswith(_ARCHIVES):
        from hypermix_fast.data.sets.archives import unpack

        folder = unpack(path)
        return _with_splits(folder) or Layout({WHOLE: partial(class_folders, _only_folder(folder) or folder)})
    raise InputError(f"{path} is not a data set: pass a folder, a zip or tar archive, a pickle or a CSV file")


def _with_splits(root: Path) -> Layout | None:
    files = sorted(path for path in root.iterdir() if not path.name.startswith(".") and path.is_file())
    if cifar.FILES.issubset(path.name for path in files):
        whole = cache(partial(cifar.read_cifar100, root))
        return Layout({name: partial(_cifar_split, whole, name) for name in cifar.SPLITS}, disjoint=True)
    if found := _by_split((path.stem, path) for path in (root / "splits" / "bertinetto").glob("*.txt")):
        return Layout({name: partial(lists.open_class_list, root, path) for name, path in found.items()})
    if found := _split_folders(root):
        return Layout({name: partial(_folder_split, path) for name, path in found.items()})
    found = _by_split((path.stem, path) for path in files if path.suffix.lower() == ".csv")
    if found and ((root / "images").is_dir() or any(map(lists.is_image_list, found.values()))):
        return Layout({name: partial(lists.open_image_list, path) for name, path in found.items()})
    matches = {path: match for path in files if (match := pickles.FILE_NAME.fullmatch(path.name))}
    if found := _by_split((match["split"], path) for path, match in matches.items()):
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
    names = list_folder(root)[0]
    found = _by_split(
        (name, root / name)
        for name in names
        if name.lower() in SPLIT_NAMES
        and any(has_images(root / name / inner) for inner in list_folder(root / name)[0])
    )
    if len(found) == 1:
        (split,) = found.values()
        for name in names:
            if name.lower() not in SPLIT_NAMES and has_images(root / name):
                raise InputError(
                    f"{root} holds both the split {split.name!r} and the folder {name!r}: "
                    f"pass {split} alone, or name the splits train, val and test"
                )
    return found


def _by_split(candidates: Iterable[tuple[str, Path]]) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for name, path in candidates:
        if (split := SPLIT_NAMES.get(name.lower())) and found.setdefault(split, path) != path:
            raise InputError(f"both {found[split]} and {path} are the {split} split: keep one")
    return found


def _only_folder(root: Path) -> Path | None:
    folders, images = list_folder(root)
    return root / folders[0] if len(folders) == 1 and not images else None
