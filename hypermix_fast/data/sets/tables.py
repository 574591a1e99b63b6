"""Text files and CSV tables, as editors and spreadsheets save them."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from hypermix_fast.common.errors import InputError

# A few class names are too little text to tell other code pages apart: given more, chardet garbles these.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_ANOTHER_SCRIPT = re.compile("[^\0-\x7f\xa0]{4}")  # No Western word has four accented letters in a row.
# These would make two classes of names that look the same: byte-order marks, padding and colour codes.
_INVISIBLE = re.compile("[\ufeff\u200b\0\x1a]|\x1b\\[[0-9;]*m")
_END = "\0"


class Row(NamedTuple):
    """A row's cells, without spaces around them, and the number of its first line."""

    line: int
    cells: list[str]


def read_lines(path: Path) -> list[str]:
    """The lines of a text file, whether they end in LF, CRLF or CR."""
    import chardet

    data = path.read_bytes()
    encoding = chardet.detect(data, include_encodings=_ENCODINGS, max_bytes=len(data) + 1)["encoding"]
    text = data.decode(encoding or "utf-8", errors="replace")
    if "\ufffd" in text or (encoding == "Windows-1252" and _ANOTHER_SCRIPT.search(text)):
        raise InputError(f"{path} is not Unicode or Western European text: save it as UTF-8")
    return io.StringIO(_INVISIBLE.sub("", text), newline=None).readlines()


def split_line(line: str, delimiter: str) -> list[str]:
    """The cells of one line, taken alone."""
    cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def read_rows(path: Path, lines: list[str], start: int, delimiter: str) -> Iterator[Row]:
    """Yield the rows from `lines[start]` on, but not the empty ones."""
    # The csv module closes an open quote at the end silently. It would then swallow this last line.
    reader = csv.reader([*lines[start:], _END], delimiter=delimiter, skipinitialspace=True)
    line = start + 1
    try:
        for cells in reader:
            if cells == [_END]:
                return
            if cells and cells[-1].endswith(_END):
                break
            if any(cells := [cell.strip() for cell in cells]):
                yield Row(line, cells)
            line = start + reader.line_num + 1
    except csv.Error as error:  # The cell has grown past the module's limit.
        raise unclosed_quote(path, line) from error
    raise unclosed_quote(path, line)


def unclosed_quote(path: Path, line: int) -> InputError:
    return InputError(f'line {line:,} of {path} opens a quote (") that is not closed on that line')
