"""Telling from a path how a data set is laid out."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from hypermix_fast.data.folders import class_folders, list_folder
from hypermix_fast.data.image_set import ImageSet
from hypermix_fast.errors import InputError

WHOLE = "all"
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


@dataclass(frozen=True)
class Layout:
    splits: dict[str, Callable[[], ImageSet]]
    disjoint: bool = False


def find_layout(path: Path) -> Layout:
    if not path.is_dir():
        raise InputError(f"{path} does not exist")
    names = [n for n in list_folder(path)[0] if n.lower() in SPLIT_NAMES and list_folder(path / n)[0]]
    splits = {SPLIT_NAMES[n.lower()]: partial(class_folders, path, n) for n in names}
    return Layout(splits or {WHOLE: partial(class_folders, path)})
