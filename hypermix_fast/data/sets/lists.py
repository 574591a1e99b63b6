"""Data given as lists: a CSV file of images, or Bertinetto's text files of class names."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from hypermix_fast.common.errors import InputError
from hypermix_fast.data.images.formats import IMAGE_SUFFIXES
from hypermix_fast.data.sets.folders import from_files
from hypermix_fast.data.sets.image_set import ImageSet
from hypermix_fast.data.sets.labels import MISSING, check_spellings
from hypermix_fast.data.sets.listing import list_folder
from hypermix_fast.data.sets.order import natural_order
from hypermix_fast.data.sets.tables import read_lines, read_rows, split_line, unclosed_quote

SUFFIXES = (".csv", ".tsv", ".txt")

_DELIMITERS = ",;\t|"
_TITLE_LINES = 50
_COMMENTS = ("# ", "```")
_OUTSIDE = re.compile(r"^([A-Za-z]:)?[/\\]|(^|[/\\])\.\.($|[/\\])")  # An absolute path, or one with "..".
# Headings, in lower case and without spaces or punctuation. If a table has several, the first here wins.
_FILE_HEADINGS = ("filename", "imagename", "filepath", "imagepath", "path", "file", "image", "imageid", "img")
_CLASS_HEADINGS = ("label", "classname", "class", "labels", "category")


class _Columns(NamedTuple):
    """`start` is the index of the first line of data, and `header` is empty for a table that has none."""

    start: int
    delimiter: str
    header: list[str]
    file: int
    label: int | None
    in_class_folders: bool = False


def open_class_list(root: Path, listing: Path) -> ImageSet:
    """One class name a line, with the images in `root/data/<class>`."""
    classes = {}
    for line, name in enumerate(map(str.strip, read_lines(listing)), 1):
        folder = _find(root, [f"data/{_inside(root, name, listing)}"], is_folder=True) if name else None
        if folder and (files := list_folder(root / folder).images):
            classes[folder.removeprefix("data/")] = [f"{folder}/{file}" for file in files]
        elif name and not name.startswith(_COMMENTS):
            raise InputError(
                f"line {line:,} of {listing} lists {name!r}, but there are no images in {root}/data/{name}"
            )
    if not classes:
        raise InputError(f"{listing} lists no classes")
    return from_files(root, classes)


def is_image_list(listing: Path) -> bool:
    try:
        return _columns(listing, read_lines(listing)).label is not None
    except InputError:
        return False


def open_image_list(listing: Path) -> ImageSet:
    """A CSV file with one image and its class a row. The images lie beside it, or in `images`."""
    class_of: dict[str, str] = {}
    spellings: dict[str, str] = {}
    for line, name, exists, label in _entries(listing, needs_labels=True):
        if label in MISSING:
            found = f", and {label!r} is a missing value" if label else ""
            raise InputError(f"line {line:,} of {listing} needs both a file and a class{found}")
        if not exists:
            raise InputError(
                f"line {line:,} of {listing} names {listing.parent / name}, which does not exist"
            )
        # Unicode can store an accent in two ways that look the same. They are one class.
        label = spellings.setdefault(unicodedata.normalize("NFC", label), label)
        if class_of.setdefault(name, label) != label:
            raise InputError(
                f"line {line:,} of {listing} puts {name} in both {class_of[name]!r} and {label!r}"
            )
    check_spellings(spellings, str(listing))
    classes = defaultdict(list)
    for name in sorted(class_of, key=natural_order):
        classes[class_of[name]].append(name)
    return from_files(listing.parent, classes)


def listed_files(listing: Path) -> list[Path]:
    """The files of a list in its own order, with or without classes. A missing one fails when it is read."""
    return [listing.parent / name for _, name, _, _ in _entries(listing, needs_labels=False)]


def _entries(listing: Path, needs_labels: bool) -> Iterator[tuple[int, str, bool, str]]:
    """Yield each row's line number, its file's relative path, whether that exists, and its class if any."""
    root, lines = listing.parent, read_lines(listing)
    columns = _columns(listing, lines)
    if needs_labels and columns.label is None:
        raise _no_header(listing, lines)
    prefixes = ["images/", ""] if (root / "images").is_dir() else [""]
    empty = True
    for line, cells in read_rows(listing, lines, columns.start, columns.delimiter):
        file, label = (_cell(cells, column) for column in (columns.file, columns.label))
        if cells == columns.header or (
            cells[0].startswith(_COMMENTS) and not ((file and label) or is_image_name(file))
        ):
            continue
        # A note may span lines. But a second stray quote closes the first, and hides the rows between them.
        later_lines = [part for cell in cells for part in cell.split("\n")[1:]]
        hidden = [_cell(split_line(part, columns.delimiter), columns.file) for part in later_lines]
        if "\n" in file + label or any(map(is_image_name, hidden)):
            raise unclosed_quote(listing, line)
        if any(cells[len(columns.header) or 2 :]):
            raise InputError(
                f"line {line:,} of {listing} has more cells than there are columns: "
                f"put quotes around a name that holds {columns.delimiter!r}"
            )
        if not file:
            raise InputError(f"line {line:,} of {listing} names no file")
        paths = [_inside(root, file, listing)]
        if label and not _OUTSIDE.search(label):  # A class name need not be a path, so that is no error.
            paths.insert(0 if columns.in_class_folders else 1, f"{label}/{paths[0]}")
        places = [prefix + path for path in paths for prefix in prefixes]
        empty = False
        found = _find(root, places)
        yield line, found or places[0], bool(found), label
    if empty:
        raise InputError(f"{listing} lists no images")


def _columns(listing: Path, lines: list[str]) -> _Columns:
    """Find the header, below any title or Excel's "sep=" line. Two columns need none."""
    found, first = None, True
    for number, line in enumerate(lines[:_TITLE_LINES]):
        splits = {delimiter: split_line(line, delimiter) for delimiter in _DELIMITERS}
        delimiter = max(splits, key=lambda delimiter: len(splits[delimiter]))
        cells = splits[delimiter]
        if line.startswith(("sep=", '"sep=')) or not any(cells):
            continue
        if names := [column for column, cell in enumerate(cells) if is_image_name(cell)]:
            # Below a line that is not understood, the other column could be anything.
            if first and len(names) == 1 and not any(cells[2:]):
                return _Columns(number, delimiter, [], names[0], 1 - names[0] if len(cells) > 1 else None)
            break
        first = False
        for header in filter(None, (_header(number + 1, *split) for split in splits.items())):
            if header.label is not None:
                return header
            found = header
    if not found:
        raise _no_header(listing, lines)
    return found


def _header(start: int, delimiter: str, cells: list[str]) -> _Columns | None:
    column_of = {re.sub(r"[\W_]", "", cell.lower()): column for column, cell in list(enumerate(cells))[::-1]}
    # easyfsl's headings mean that each image lies in a folder named after its class.
    if {"imagename", "classname"} <= column_of.keys() and not {"filename", "label"} <= column_of.keys():
        return _Columns(start, delimiter, cells, column_of["imagename"], column_of["classname"], True)
    file, label = (
        next((column_of[name] for name in names if name in column_of), None)
        for names in (_FILE_HEADINGS, _CLASS_HEADINGS)
    )
    return None if file is None else _Columns(start, delimiter, cells, file, label)


def _no_header(listing: Path, lines: list[str]) -> InputError:
    first = lines[0].strip()[:60] if lines else ""
    return InputError(
        f"{listing} must start with filename,label or class_name,image_name, or a header like them, "
        f"not {first!r}"
    )


def _cell(cells: list[str], column: int | None) -> str:
    return cells[column] if column is not None and column < len(cells) else ""


def is_image_name(cell: str) -> bool:
    return cell.lower().endswith(IMAGE_SUFFIXES)


def _find(root: Path, places: list[str], is_folder: bool = False) -> str | None:
    """The first of these paths that exists, spelled as it is on disk."""
    exists = os.path.isdir if is_folder else os.path.isfile
    if exists(f"{root}/{places[0]}"):
        return places[0]
    # macOS may store an accent as a separate character, and lists often leave the suffix out.
    spellings = (
        name + suffix
        for suffix in ("", ".JPEG", ".jpg", ".png", ".jpeg", ".JPG")
        for place in places
        for name in (place, unicodedata.normalize("NFC", place), unicodedata.normalize("NFD", place))
    )
    return next((name for name in spellings if exists(f"{root}/{name}")), None)


def _inside(root: Path, name: str, listing: Path) -> str:
    """A listed path, relative to `root` and with forward slashes."""
    path = name.replace("\\", "/")
    if _OUTSIDE.search(path):
        for base in (root.absolute(), root.resolve()):
            path = path.removeprefix(f"{base.as_posix()}/")
        if _OUTSIDE.search(path):
            raise InputError(f"{listing} names {name!r}, which is outside the data set")
    return path
