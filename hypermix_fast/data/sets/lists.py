"""Splits given as lists: Bertinetto's class names, and Ravi's or easyfsl's CSV files."""

import csv
import os
import unicodedata
from collections import defaultdict
from pathlib import Path, PureWindowsPath

from hypermix_fast.common.errors import InputError
from hypermix_fast.data.sets.folders import from_files, list_folder
from hypermix_fast.data.sets.image_set import ImageSet
from hypermix_fast.data.sets.order import natural_order

# The columns of the file and of the class, and where the file lies.
_HEADERS = {("filename", "label"): "{file}", ("image_name", "class_name"): "{label}/{file}"}


def open_class_list(root: Path, listing: Path) -> ImageSet:
    """One class name a line, with the images in `root/data/<class>`."""
    classes = {}
    for name in filter(None, map(str.strip, _lines(listing))):
        folder = root / "data" / _inside(name, listing)
        if not folder.is_dir() or not (files := list_folder(folder)[1]):
            raise InputError(f"{listing} lists {name!r}, but there are no images in {folder}")
        classes[name] = [f"data/{name}/{file}" for file in files]
    if not classes:
        raise InputError(f"{listing} lists no classes")
    return from_files(root, classes)


def is_image_list(listing: Path) -> bool:
    with listing.open(encoding="utf-8-sig", errors="replace") as file:
        return _header(file.readline(2**16)) is not None


def open_image_list(listing: Path) -> ImageSet:
    """A CSV file with one image a row. The images lie beside it, or in `images`."""
    root, (first, *lines) = listing.parent, _lines(listing) or [""]
    if not (header := _header(first)):
        raise InputError(
            f"{listing} must start with filename,label or class_name,image_name, not {first.strip()[:60]!r}"
        )
    delimiter, columns, pattern = header
    prefix = "images/" if (root / "images").is_dir() else ""
    class_of: dict[str, str] = {}
    spellings: dict[str, str] = {}
    try:
        rows = list(csv.reader(lines, delimiter=delimiter))
    except csv.Error as error:
        raise InputError(f"{listing} is damaged: {error}") from error
    for number, row in enumerate(rows, 2):
        if not "".join(row).strip():
            continue
        file, label = (row[column].strip() if column < len(row) else "" for column in columns)
        if not (file and label):
            raise InputError(f"line {number} of {listing} needs both a file and a class")
        name = _existing(root, prefix + _inside(pattern.format(file=file, label=label), listing))
        if name is None:
            place = root / prefix / pattern.format(file=file, label=label)
            raise InputError(f"line {number} of {listing} names {place}, which does not exist")
        # An accent can be stored in two ways that look the same. They are one class, spelled as it first was.
        label = spellings.setdefault(unicodedata.normalize("NFC", label), label)
        if class_of.setdefault(name, label) != label:
            raise InputError(
                f"line {number} of {listing} puts {file} in both {class_of[name]!r} and {label!r}"
            )
    if not class_of:
        raise InputError(f"{listing} lists no images")
    classes = defaultdict(list)
    for name in sorted(class_of, key=natural_order):
        classes[class_of[name]].append(name)
    return from_files(root, classes)


def _header(line: str) -> tuple[str, list[int], str] | None:
    for delimiter in ",;\t":
        cells = [cell.strip().strip('"').lower() for cell in line.split(delimiter)]
        for names, pattern in _HEADERS.items():
            if set(names) <= set(cells):
                return delimiter, [cells.index(name) for name in names], pattern
    return None


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text(encoding="utf-8-sig").splitlines(keepends=True)
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8") from error


def _existing(root: Path, name: str) -> str | None:
    # ImageNet's lists often leave the suffix out.
    return next((found for found in (name, f"{name}.JPEG") if os.path.isfile(f"{root}/{found}")), None)  # noqa: PTH113


def _inside(name: str, listing: Path) -> str:
    if name.startswith(("/", "\\")) or (".." in name and ".." in PureWindowsPath(name).parts):
        raise InputError(f"{listing} names {name!r}, which is outside the data set")
    return name
